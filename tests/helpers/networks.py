"""Small Keras models for use as backbones."""

import keras


def create_two_stage_network():
    images = keras.Input((None, None, 3))
    first_stage = keras.layers.Conv2D(4, 3, 2, activation="relu")(images)
    return keras.Model(images, [first_stage, keras.layers.Conv2D(12, 3, 2, activation="relu")(first_stage)])
