import itertools

import numpy as np
import pytest
import tensorflow as tf

from setfeat_tf.data import pipelines
from setfeat_tf.data.episodes import EpisodeSampler, EpisodeShape
from tests.helpers.fixtures import create_image

PIXELS = np.stack([create_image(class_index, 0, (18, 18)) for class_index in range(6)])
LABELS = np.arange(6, dtype=np.int32)


def read_batches(batch_count, labels=LABELS, first_step=0, replica_count=1, seed=0):
    """Returns the concatenation of the first batches."""
    pipeline = pipelines.Pipeline(PIXELS, pipelines.ShuffledBatchSampler(labels, 8, seed), seed, {"label": LABELS})
    dataset = pipeline.create_dataset(first_step, tf.distribute.InputContext(num_replicas_in_sync=replica_count))
    batches = itertools.islice(dataset.as_numpy_iterator(), batch_count)
    return tf.nest.map_structure(lambda *arrays: np.concatenate(arrays), *batches)


def test_each_pass_has_every_image_once_in_a_new_order():
    sampler = pipelines.ShuffledBatchSampler(np.arange(10), 4, seed=0)
    first, second = np.concatenate([sampler.sample(step).item_indices for step in range(5)]).reshape(2, 10)
    assert sorted(first) == sorted(second) == list(range(10))
    assert list(first) != list(second)


def test_step_is_independent_of_resume_point_and_replica_count():
    expected = read_batches(3)
    actual = read_batches(8, first_step=1, replica_count=4)
    for actual_array, expected_array in zip(tf.nest.flatten(actual), tf.nest.flatten(expected)):
        np.testing.assert_array_equal(actual_array, expected_array[8:])
    assert len(np.unique(expected.random_values, axis=0)) == 24
    assert not np.allclose(read_batches(3, seed=1).random_values, expected.random_values)


def test_images_and_precomputed_rows_match_their_labels():
    batch = read_batches(2)
    np.testing.assert_array_equal(batch.images, PIXELS[batch.labels])
    np.testing.assert_array_equal(batch.precomputed["label"], batch.labels)


def test_each_orientation_is_a_class():
    images, labels, *_ = read_batches(6, pipelines.expand_orientation_labels(LABELS))
    assert sorted(labels) == list(range(48))
    assert len({image.tobytes() for image in images}) == 48
    np.testing.assert_array_equal(images[labels == 1][0], np.rot90(images[labels == 0][0]))


@pytest.mark.parametrize(("is_dense", "shots", "expected_turns"), [(True, 1, 7), (True, 3, 2), (False, 3, 1)])
def test_support_masks_select_shots_images_of_each_class(is_dense, shots, expected_turns):
    labels = np.arange(6).repeat(9)
    shape = EpisodeShape(4, (shots,), 7 - shots)
    sample = pipelines.EpisodeBatchSampler(EpisodeSampler(labels), shape, 2, is_dense, 0).sample(5)
    for item_indices, episode_labels in zip(sample.item_indices, sample.labels):
        assert len(set(zip(labels[item_indices], episode_labels))) == 4
    assert sample.support_masks.shape == (2, expected_turns, 28)
    assert sample.support_masks.sum(1).max() == 1
    for mask in sample.support_masks[0]:
        assert np.bincount(sample.labels[0][mask]).tolist() == [shots] * 4
