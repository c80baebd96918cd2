"""Confidence intervals over episodes."""

import math

import numpy as np


def compute_mean_and_ci95(values: np.ndarray) -> tuple[float, float]:
    """Returns the mean of `values`, and the half-width of its 95% confidence interval: 1.96 standard errors."""
    return float(values.mean()), float(1.96 * values.std(ddof=1) / math.sqrt(len(values)))


def compute_paired_difference(values: np.ndarray, baseline_values: np.ndarray) -> tuple[float, float]:
    """Returns the mean difference of two measurements on the same episodes, and its 95% half-width."""
    return compute_mean_and_ci95(values - baseline_values)
