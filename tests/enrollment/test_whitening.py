"""Compares the whitened classifier with a direct NumPy implementation, which refits for every held-out example."""

import numpy as np
import pytest
import scipy.linalg
import tensorflow as tf

from setfeat_tf.enrollment.whitening import WhitenedFit, compute_patch_weight

VECTOR_WEIGHTS = np.array([0.5, 0.5, 1.0], np.float32)
SHRINKAGE = 0.05
# Float32 rounding (1.2e-7) is amplified by the condition number of the whitening, at most 1 + rows / SHRINKAGE,
# which is below 1,000 for the 44 rows of the largest support.
TOLERANCE = 1.2e-7 * 1000
SUPPORTS = {
    "fewer_rows_than_features": ([3, 1, 2, 4], 2),
    "more_rows_than_features": ([9, 1, 12], 2),
    "one_view": ([2, 3, 2], 1),
    "one_class": ([4], 2),
}


def create_support(example_counts, view_count):
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.repeat(np.arange(len(example_counts)), example_counts)).astype(np.int32)
    images = rng.normal(size=(len(example_counts), 1, 3, 8))[labels] + rng.normal(size=(len(labels), 1, 3, 8))
    sets = 1 + images + 0.3 * rng.normal(size=(len(labels), view_count, 3, 8))
    return sets.astype(np.float32), labels


def convert_to_rows(sets):
    vectors = sets / np.linalg.norm(sets.astype(np.float64), axis=-1, keepdims=True) * VECTOR_WEIGHTS[:, None]
    return vectors.reshape(*sets.shape[:-2], -1)


def fit_reference(sets, labels, ridge=None):
    """Returns the class means, a function from two arrays of rows to their whitened cosines, and the ridge."""
    rows = convert_to_rows(sets)
    means = np.stack([rows[labels == label].mean((0, 1)) for label in range(labels.max() + 1)])
    center = means.sum(0) / (len(means) + 1)
    ridge = ridge or SHRINKAGE * np.square(rows - center).sum(-1).mean()
    residuals = (rows - means[labels, None]).reshape(-1, rows.shape[-1])
    whitening = np.linalg.inv(scipy.linalg.sqrtm(residuals.T @ residuals + ridge * np.eye(rows.shape[-1])))

    def compute_cosines(first_rows, second_rows):
        whitened = [(item - center) @ whitening for item in (first_rows, second_rows)]
        first, second = (item / np.linalg.norm(item, axis=1, keepdims=True) for item in whitened)
        return first @ second.T

    return means, compute_cosines, ridge


def fit_whitening(sets, labels):
    return WhitenedFit(tf.constant(sets), labels, int(labels.max()) + 1, tf.constant(VECTOR_WEIGHTS), SHRINKAGE)


@pytest.mark.parametrize("name", SUPPORTS)
def test_scores_match_explicit_whitening(name):
    sets, labels = create_support(*SUPPORTS[name])
    queries = np.random.default_rng(1).normal(1, 1, (5, 3, 8)).astype(np.float32)
    means, compute_cosines, _ = fit_reference(sets, labels)
    scorer = fit_whitening(sets, labels).scorer
    np.testing.assert_allclose(scorer(queries), compute_cosines(convert_to_rows(queries), means), atol=TOLERANCE)
    expected = compute_cosines(convert_to_rows(queries), convert_to_rows(sets[:, 0]))
    np.testing.assert_allclose(scorer.compare_sets(queries, sets[:, 0]), expected, atol=TOLERANCE)


@pytest.mark.parametrize("name", SUPPORTS)
def test_held_out_scores_match_refits(name):
    sets, labels = create_support(*SUPPORTS[name])
    _, _, ridge = fit_reference(sets, labels)
    example_indices = np.flatnonzero(np.bincount(labels)[labels] > 1)
    expected = []
    for index in example_indices:
        means, compute_cosines, _ = fit_reference(np.delete(sets, index, 0), np.delete(labels, index), ridge)
        expected.append(compute_cosines(convert_to_rows(sets[index, :1]), means)[0])
    np.testing.assert_allclose(fit_whitening(sets, labels).score_held_out(example_indices), expected, atol=TOLERANCE)


def create_two_class_sets(class_cosines, view_cosines):
    """Returns one image of each of two classes. Each argument has one cosine for each vector."""
    angles = np.arccos(class_cosines) * np.arange(2)[:, None, None] + np.arccos(view_cosines) * np.arange(2)[:, None]
    return np.stack([np.cos(angles), np.sin(angles)], -1).astype(np.float32)


@pytest.mark.parametrize(
    ("class_cosines", "view_cosines", "expected"),
    [
        ([0.8, 0.5], [0.9, 0.9], 0.5 * (0.1 / 0.5) / (0.1 / 0.2)),
        ([0.8, 0.0], [0.9, 0.9], 0.0),
        ([0.5, 0.9], [0.99, 0.9], 1.0),
    ],
    ids=["intermediate", "orthogonal_class_tokens", "noisy_class_token"],
)
def test_patch_weight_follows_similarity_and_noise(class_cosines, view_cosines, expected):
    sets = create_two_class_sets(class_cosines, view_cosines)
    assert float(compute_patch_weight(sets, np.arange(2), 2, class_token_index=1)) == pytest.approx(expected, abs=1e-5)
