"""Synthetic sets and results."""

import numpy as np

from setfeat_tf.evaluation.results import EvaluationResult


def create_clustered_sets(seed, noise_std=2.0):
    """Returns sets `[2700, 2, 16]` from 30 Gaussian clusters, and their labels."""
    rng = np.random.default_rng(seed)
    labels = np.arange(30).repeat(90)
    sets = rng.normal(size=(30, 2, 16))[labels] + noise_std * rng.normal(size=(len(labels), 2, 16))
    return sets.astype(np.float32), labels


def create_result(episode_accuracies, **overrides):
    fields = {
        "ways": 5,
        "queries": 15,
        "episodes": len(episode_accuracies[1]),
        "metric": "sum_min",
        "top_m": None,
        "split": "test",
        "seed": 0,
        "precision": "float32",
        "beyond_paper": {},
        "classes_seen_in_training": 0,
        "model": {},
        "data": {},
    }
    return EvaluationResult(episode_accuracies, **(fields | overrides))
