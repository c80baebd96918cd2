import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf

from setfeat_tf.modeling import attention, tiles
from setfeat_tf.modeling.mappers import LinearMappers


def create_feature_map(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def test_linear_mappers_match_keras_attention_without_output_projection():
    feature_map = 3 * create_feature_map(2, 5, 4, 6)
    mappers = LinearMappers(count=3, dim=8)
    actual_sets, actual_weights = mappers(feature_map, return_attention=True)
    patches = feature_map.reshape(2, 20, 6)
    reference = keras.layers.MultiHeadAttention(3, 8, use_bias=False, output_shape=24)
    reference.build(patches.shape, patches.shape)
    reference.set_weights([*mappers.get_weights()[:3], np.eye(24).reshape(3, 8, 24)])
    attended, expected_weights = reference(patches, patches, return_attention_scores=True)
    expected_sets = keras.layers.LayerNormalization(epsilon=1e-5)(np.mean(attended, 1).reshape(2, 3, 8))
    assert isinstance(mappers, keras.layers.MultiHeadAttention)
    np.testing.assert_allclose(actual_weights, expected_weights, atol=1e-5)
    np.testing.assert_allclose(actual_sets, expected_sets, atol=1e-4)
    np.testing.assert_allclose(mappers(patches), actual_sets, atol=1e-6)


def test_kernels_are_initialized_by_fan_in():
    mappers = LinearMappers(count=8, dim=64)
    mappers.build((None, 4, 4, 100))
    for kernel in mappers.get_weights()[:3]:
        assert np.abs(kernel).max() == pytest.approx(0.1, rel=0.01)


def test_patch_limit_reads_a_regular_grid():
    feature_map = create_feature_map(2, 9, 9, 4)
    mappers = LinearMappers(2, 4)
    np.testing.assert_allclose(mappers(feature_map, patch_limit=10), mappers(feature_map[:, ::3, ::3]), atol=1e-6)


@pytest.mark.parametrize(("profile", "batch_size"), [(tiles.CPU, 5), (tiles.CPU, None), (tiles.GPU, 5)])
@pytest.mark.parametrize("max_scores", [25, 200, 10_000], ids=["row_chunks", "padded_tiles", "one_tile"])
def test_tiled_gradients_match_autodiff(max_scores, profile, batch_size):
    rng = np.random.default_rng(max_scores)
    inputs = [tf.constant(rng.normal(size=(5, row_count, 3)), tf.float32) for row_count in (14, 7)]

    def compute_tiled(queries, keys):
        return attention.compute_mean_attention(queries, keys, 2, True), attention.attend_to_keys(queries, keys, True)

    def compute_reference(queries, keys):
        weights = tf.nn.softmax(tf.einsum("brc,bsc->brs", queries, keys))
        return tf.reduce_mean(tf.reshape(weights, [-1, 7, 2, 7]), 1), weights @ keys

    def compute_outputs_and_gradients(function):
        @tf.function(input_signature=[tf.TensorSpec([batch_size, row_count, 3]) for row_count in (14, 7)])
        def differentiate(queries, keys):
            with tf.GradientTape() as tape:
                tape.watch([queries, keys])
                outputs = function(queries, keys)
                total = sum(tf.reduce_sum(tf.sin(3 * output)) for output in outputs)
            return [*outputs, *tape.gradient(total, [queries, keys])]

        return differentiate(*inputs)

    with tiles.use_profile(dataclasses.replace(profile, max_scores=max_scores)):
        actual_values = compute_outputs_and_gradients(compute_tiled)
    for actual, expected in zip(actual_values, compute_outputs_and_gradients(compute_reference)):
        np.testing.assert_allclose(actual, expected, atol=2e-5)
