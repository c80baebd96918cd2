import keras
import numpy as np
import pytest
import tensorflow as tf

import setfeat_tf
from setfeat_tf.config.model import Architecture
from setfeat_tf.errors import UserError
from setfeat_tf.modeling.encoder import SetEncoder, clone_encoder
from tests.helpers.fixtures import ROOT, create_image
from tests.helpers.networks import create_two_stage_network

RESIDUAL = Architecture("residual", (4, 5, 6, 8), "convolutional_residual")


def create_pixels(count, size):
    return np.random.default_rng(0).uniform(0, 255, (count, size, size, 3)).astype(np.float32)


@pytest.mark.parametrize(
    ("name", "expected_count"),
    [("setfeat4", 236_480), ("setfeat4_512", 1_583_304), ("setfeat12", 12_298_628), ("setfeat12_star", 11_465_700)],
)
def test_parameter_count_matches_the_paper(name, expected_count):
    assert sum(np.prod(weight.shape) for weight in SetEncoder(name).trainable_weights) == expected_count


@pytest.mark.parametrize(
    ("backbone", "layout"),
    [("setfeat4", (1, 2, 3, 4)), ("setfeat4", (0, 2, 0, 0)), ("setfeat4", (0, 0, 0, 0)), (RESIDUAL, (1, 0, 2, 2))],
)
def test_every_weight_gets_a_gradient(backbone, layout):
    encoder = SetEncoder(backbone, layout)
    with tf.GradientTape() as tape:
        sets = encoder(create_pixels(3, 49), training=True)
        total = tf.reduce_sum(sets * np.random.default_rng(1).normal(size=sets.shape))
    assert sets.shape == (3, *encoder.set_shape)
    for weight, gradient in zip(encoder.trainable_weights, tape.gradient(total, encoder.trainable_weights)):
        assert np.any(gradient) == (weight.name != "bias"), weight.path  # Batch normalization cancels a bias.


@pytest.mark.parametrize("size", [16, 17, 31])
@pytest.mark.parametrize("backbone", ["setfeat4", RESIDUAL])
def test_built_in_backbone_accepts_any_size_from_16(backbone, size):
    assert np.isfinite(SetEncoder(backbone)(create_pixels(2, size))).all()


def test_return_attention_gives_the_weights_of_each_output():
    _, weights = SetEncoder(RESIDUAL, (2, 0, 0, 1))(create_pixels(2, 32), return_attention=True)
    assert [tuple(tensor.shape) for tensor in weights] == [(2, 2, 256, 64), (2, 1, 4, 1)]
    np.testing.assert_allclose(np.sum(weights[0], -1), 1, atol=1e-5)


def test_moving_statistics_match_keras_layers():
    images = create_pixels(4, 24) / 255
    stage = setfeat_tf.PlainStage(5)
    reference = keras.Sequential(
        [keras.layers.Conv2D(5, 3, padding="same"), keras.layers.BatchNormalization(momentum=0.9)]
    )
    stage.build(images.shape)
    reference.build(images.shape)
    stage.conv1.bias.assign(np.arange(5))
    reference.set_weights(stage.get_weights())
    stage(images, training=True)
    reference(images, training=True)
    for actual, expected in zip(stage.get_weights(), reference.get_weights()):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_layers_and_losses_train_and_round_trip_in_keras_model(tmp_path):
    inputs = keras.Input((20, 20, 3))
    features = setfeat_tf.ResidualStage(6)(setfeat_tf.PlainStage(4)(inputs / 255))
    parts = [setfeat_tf.LinearMappers(2, 8)(features), setfeat_tf.ConvolutionalMappers(1, 8, residual=True)(features)]
    model = keras.Model(inputs, keras.layers.Concatenate(1)(parts))
    model.compile("adam", setfeat_tf.TopMLoss(ways=2, top_m=2, scale=3.0))
    images = create_pixels(6, 20)
    labels = np.array([0, 1, 0, 1, 1, 0])
    losses = model.fit(images, labels, batch_size=6, epochs=8, shuffle=False, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded(images), model(images))
    assert loaded.loss(labels, model(images)) == model.loss(labels, model(images))


@pytest.mark.parametrize("is_custom", [False, True])
def test_encoder_round_trips_through_keras_file(is_custom, tmp_path):
    encoder = SetEncoder(create_two_stage_network(), image_size=32) if is_custom else SetEncoder(RESIDUAL, (0, 1, 0, 2))
    encoder(create_pixels(4, 32), training=True)
    encoder.save(tmp_path / "encoder.keras")
    loaded = keras.saving.load_model(tmp_path / "encoder.keras")
    np.testing.assert_array_equal(loaded(create_pixels(2, 32)), encoder(create_pixels(2, 32)))


@pytest.mark.parametrize("name", ["encoder", "custom_encoder"])
def test_version_1_keras_file_loads(name):
    samples = ROOT / "tests" / "samples" / "v1"
    sets = keras.saving.load_model(samples / f"{name}.keras")(create_image(0, 0, (24, 24))[None])
    np.testing.assert_allclose(sets, np.load(samples / "encoder_sets.npz")[name], atol=1e-4)


def test_mappers_on_a_keras_model_start_as_its_pooled_features():
    network = create_two_stage_network()
    images = create_pixels(3, 24)
    sets = SetEncoder(network, (1, 2), 24, (0, 0, 0), (1, 1, 1))(images).numpy()
    pooled = np.mean(network(images)[1], (1, 2))
    standardized = (pooled - pooled.mean(1, keepdims=True)) / pooled.std(1, keepdims=True)
    np.testing.assert_allclose(sets[:, 1:], np.stack([standardized] * 2, 1), atol=1e-3)
    assert np.abs(sets[:, 0] - 1).max() < 0.4


def test_layout_must_match_the_output_count():
    with pytest.raises(UserError, match="4 counts, but the backbone has 2 outputs"):
        SetEncoder(create_two_stage_network(), (1, 2, 3, 4))


@pytest.mark.parametrize("layer_type", ["rescaling", "normalization"])
def test_network_that_rescales_its_input_gets_raw_pixels(layer_type):
    images = create_pixels(2, 20)
    layer = keras.layers.Rescaling(1 / 255) if layer_type == "rescaling" else keras.layers.Normalization()
    inputs = keras.Input((20, 20, 3))
    network = keras.Model(inputs, layer(inputs))
    if layer_type == "normalization":
        layer.adapt(images)
    encoder = clone_encoder(SetEncoder(network), "float32")
    assert encoder.image_size == 20
    np.testing.assert_allclose(encoder.backbone(images)[0], network(images), atol=1e-5)


def test_bgr_network_gets_reversed_channels():
    inputs = keras.Input((20, 20, 3))
    network = keras.Model(inputs, keras.layers.Identity()(inputs))
    encoder = SetEncoder(network, pixel_mean=(103.939, 116.779, 123.68), pixel_std=(1, 1, 1), channel_order="bgr")
    expected = keras.applications.resnet50.preprocess_input(create_pixels(2, 20))
    np.testing.assert_allclose(encoder.backbone(create_pixels(2, 20))[0], expected, atol=1e-4)


def test_dictionary_outputs_keep_their_order_and_may_be_tokens(tmp_path):
    inputs = keras.Input((20, 20, 3))
    feature_map = keras.layers.Conv2D(4, 3)(inputs)
    tokens = keras.layers.Dense(6)(keras.layers.Reshape((-1, 4))(feature_map))
    keras.Model(inputs, {"shallow": feature_map, "deep": tokens}).save(tmp_path / "network.keras")
    encoder = clone_encoder(SetEncoder(tmp_path / "network.keras"), "float32")
    assert encoder.backbone.get_outputs() == [("shallow", (None, 18, 18, 4)), ("deep", (None, 324, 6))]
    assert encoder(create_pixels(2, 20)).shape == (2, 3, 6)


def test_float32_layers_stay_in_float32():
    inputs = keras.Input((20, 20, 3))
    features = keras.layers.Conv2D(4, 3, name="mixed", dtype="mixed_float16")(inputs)
    network = keras.Model(inputs, keras.layers.Conv2D(4, 3, name="pinned", dtype="float32")(features))
    clone = clone_encoder(clone_encoder(SetEncoder(network), "float32"), "mixed_bfloat16").backbone.network
    assert [clone.get_layer(name).compute_dtype for name in ("mixed", "pinned")] == ["bfloat16", "float32"]
