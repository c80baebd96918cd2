import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

from setfeat_tf.evaluation import mapper_statistics
from setfeat_tf.modeling.encoder import SetEncoder, clone_encoder

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)


@pytest.fixture(scope="module")
def encoder():
    keras.utils.set_random_seed(0)
    encoder = SetEncoder("setfeat4", layout=(0, 3, 1, 2), image_size=32)
    for mappers in encoder.mappers:
        mappers.query_dense.kernel.assign(100 * mappers.query_dense.kernel)
    return encoder


def test_count_matches_counts_nearest_vectors():
    permutation = np.eye(3)[[1, 0, 2]]
    sets = np.array([np.eye(3), permutation, np.eye(3)])
    np.testing.assert_array_equal(mapper_statistics.count_matches(sets, np.array([0, 0, 1])), 2 * permutation)


def test_off_diagonal_fraction_matches_brute_force():
    sets = np.random.default_rng(0).normal(size=(12, 4, 6))
    labels = np.arange(12) % 3
    is_off_diagonal = [
        np.argmax(sets[support] @ vector / np.linalg.norm(sets[support], axis=-1)) != index
        for query, support in itertools.permutations(range(12), 2)
        if labels[query] == labels[support]
        for index, vector in enumerate(sets[query])
    ]
    assert mapper_statistics.compute_off_diagonal_fraction(sets, labels) == pytest.approx(np.mean(is_off_diagonal))


def test_attention_correlation_matches_numpy(encoder):
    _, attention_weights = encoder(PIXELS, return_attention=True)
    outputs = encoder.backbone.get_outputs()
    expected = {}
    for output, weights in ((outputs[1], attention_weights[0]), (outputs[3], attention_weights[2])):
        pairs = np.triu_indices(weights.shape[1], 1)
        expected[output.name] = np.mean([np.corrcoef(received)[pairs] for received in np.mean(weights, 2)])
    assert mapper_statistics.compute_attention_correlation(encoder, PIXELS) == pytest.approx(expected, abs=1e-3)


def test_attention_correlation_of_uniform_attention_is_one(encoder):
    uniform_encoder = clone_encoder(encoder, "float32")
    for mappers in uniform_encoder.mappers:
        mappers.initialize_as_mean_pooling(attenuate=False)
    assert list(mapper_statistics.compute_attention_correlation(uniform_encoder, PIXELS).values()) == [1, 1]


def test_attention_correlation_accepts_mirrored_variables(encoder):
    strategy = tf.distribute.MirroredStrategy([device.name for device in tf.config.list_logical_devices("CPU")])
    expected = pytest.approx(mapper_statistics.compute_attention_correlation(encoder, PIXELS))
    with strategy.scope():
        mirrored_encoder = clone_encoder(encoder, "float32")
        assert mapper_statistics.compute_attention_correlation(mirrored_encoder, PIXELS) == expected
    assert mapper_statistics.compute_attention_correlation(mirrored_encoder, PIXELS) == expected
