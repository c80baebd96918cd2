"""Episode sampling and the resolution of the episode shape."""

import hashlib

import numpy as np
import pytest

from setfeat_tf.data.episodes import EpisodeSampler, EpisodeShape, resolve_episode_shape
from setfeat_tf.data.split import MASKED_ID
from setfeat_tf.errors import UserError

PAPER_SHAPE = EpisodeShape(5, (1, 5), 15)
UNSET = (None, None, None)


def resolve_shape(class_sizes, requested=UNSET):
    class_names = [f"class{index}" for index in range(len(class_sizes))]
    return resolve_episode_shape(class_names, np.array(class_sizes), requested, PAPER_SHAPE, "test")


def join_indices(episodes):
    """Returns the support and query indices of each class of each episode, `[E, ways, shots + queries]`."""
    return np.concatenate([episodes.support, episodes.query.reshape(*episodes.support.shape[:2], -1)], axis=-1)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("is_imbalanced", [False, True])
def test_episodes_contain_distinct_images_of_distinct_classes(seed, is_imbalanced):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(9), [1, *rng.integers(14, 30, 8)]))
    sampler = EpisodeSampler(labels)
    if is_imbalanced:
        episodes = sampler.sample_imbalanced_episodes(4, 2, 3, 50, rng, alpha=2)
    else:
        episodes = sampler.sample_episodes(4, 2, 3, 50, rng)
    for support, query, query_labels in zip(*episodes):
        classes = labels[support[:, 0]]
        assert len({*support.ravel(), *query}) == 20
        assert len(set(classes)) == 4
        assert (labels[support] == classes[:, None]).all()
        np.testing.assert_array_equal(labels[query], classes[query_labels])
    distribution_count = len({tuple(np.bincount(query_labels)) for query_labels in episodes.labels})
    if is_imbalanced:
        assert distribution_count > 20
    else:
        assert distribution_count == 1


def test_random_stream_matches_version_1():
    episodes = EpisodeSampler(np.arange(200) % 7).sample_episodes(5, 2, 3, 20, np.random.default_rng(0))
    assert hashlib.sha256(join_indices(episodes).tobytes()).hexdigest()[:16] == "633e07556a33ef61"


@pytest.mark.parametrize(
    ("labels", "image_ids"),
    [([0, 0, 0, 0, 1, 1, 1, 1], None), ([0] * 6 + [1] * 5, [0, MASKED_ID, 2, 3, MASKED_ID, 5, 6, 7, 8, 9, MASKED_ID])],
)
def test_sampling_is_uniform_over_unmasked_images(labels, image_ids):
    sampler = EpisodeSampler(np.array(labels), None if image_ids is None else np.array(image_ids))
    support, query, _ = sampler.sample_episodes(2, 1, 1, 12_000, np.random.default_rng(0))
    _, counts = np.unique(np.stack([support[:, 0, 0], query[:, 0]], 1), axis=0, return_counts=True)
    assert len(counts) == 24  # 2 classes with 4 * 3 ordered pairs each.
    assert np.abs(counts - 500).max() < 4 * np.sqrt(500)  # 4 standard deviations.


def test_only_duplicate_and_masked_samples_are_replaced():
    labels = np.arange(60) // 12
    image_ids = np.arange(60)
    image_ids[[1, 2, 13]] = [0, 0, 12]
    image_ids[30] = MASKED_ID
    original_rng = np.random.default_rng(0)
    rng = np.random.default_rng(0)
    original = join_indices(EpisodeSampler(labels).sample_episodes(3, 2, 3, 300, original_rng)).reshape(-1, 5)
    actual = join_indices(EpisodeSampler(labels, image_ids).sample_episodes(3, 2, 3, 300, rng)).reshape(-1, 5)
    for original_row, row in zip(original, actual):
        assert len(set(image_ids[row]) - {MASKED_ID}) == 5
        assert np.count_nonzero(row == original_row) == len(set(image_ids[original_row]) - {MASKED_ID})
    np.testing.assert_array_equal(labels[actual], labels[original])
    assert (actual != original).any()
    assert rng.random() == original_rng.random()


def test_class_size_counts_distinct_images():
    sampler = EpisodeSampler(np.repeat([0, 1, 2], 3), np.array([0, 0, 0, 3, 4, MASKED_ID, 6, 7, 8]))
    assert sampler.class_sizes.tolist() == [1, 2, 3]
    assert sampler.sample_episodes(2, 1, 1, 50, np.random.default_rng(0)).support.min() == 3


def test_imbalance_requires_enough_large_classes():
    with pytest.raises(UserError, match="`imbalance` requires 2 classes of 7 images, but 1 have"):
        EpisodeSampler(np.repeat([0, 1], [6, 7])).sample_imbalanced_episodes(2, 1, 3, 1, np.random.default_rng(0), 2)


@pytest.mark.parametrize(
    ("class_sizes", "requested", "expected"),
    [
        ([600] * 19 + [2], UNSET, PAPER_SHAPE),
        ([600] * 19 + [2], (5, (5,), 15), (5, (5,), 15)),
        ([20] * 5 + [19, 1], UNSET, PAPER_SHAPE),
        ([600] * 4 + [2], UNSET, (4, (1, 5), 15)),
        ([600] * 4 + [15], UNSET, (5, (1, 5), 10)),
        ([10] * 19 + [2], UNSET, (5, (1, 5), 5)),
        (list(range(10, 20)), UNSET, (5, (1, 5), 5)),
        ([5, 9, 9], UNSET, (3, (1,), 4)),
        ([600, 2], UNSET, (2, (1,), 1)),
        ([5] + [9] * 5, (None, (5,), None), (5, (5,), 4)),
    ],
)
def test_shape_is_reduced_only_if_too_few_classes_supply_it(class_sizes, requested, expected):
    assert resolve_shape(class_sizes, requested) == expected


def test_reduced_shape_and_excluded_classes_are_logged(caplog):
    with caplog.at_level("INFO"):
        resolve_shape([9, 9, 9, 2])
    assert "3-way 1,5-shot episodes of 4 queries" in caplog.text
    assert "(1 of 4): class3 (2)" in caplog.text


@pytest.mark.parametrize(
    ("requested", "message"),
    [
        ((5, None, None), "`ways=5` requires 5 classes.*has 3"),
        ((None, (5,), None), "require 3 classes of 6 images.*'class1' has 5"),
    ],
)
def test_requested_value_that_cannot_fit_is_rejected(requested, message):
    with pytest.raises(UserError, match=message):
        resolve_shape([9, 5, 9], requested)


def test_resolved_shape_can_always_be_sampled():
    rng = np.random.default_rng(0)
    for _ in range(300):
        class_sizes = np.append(rng.integers(1, rng.choice([4, 25, 80]), rng.integers(9)), [2, 3])
        shape = resolve_shape(class_sizes)
        assert shape.queries >= 1
        assert np.count_nonzero(class_sizes >= max(shape.shots) + shape.queries) >= shape.ways >= 2
