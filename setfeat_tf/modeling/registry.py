"""Registers the package's layers and losses with Keras, so that saved models can name them."""

from typing import Any

import keras

register_serializable = keras.saving.register_keras_serializable("setfeat_tf")
Shape = tuple[Any, ...]  # An unknown dimension is None.
