"""Converts class scores to probabilities and familiarity, calibrated by leave-one-out and blended with a prior."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

_QUANTILE_LEVELS = np.array([0.001, *np.arange(1, 100) / 100, 0.999], np.float32)
_LOG_SCALE_GRID = np.linspace(-2, 2, 41, dtype=np.float32)
_LOG_SCALE_DEVIATION = 0.5
_PRIOR_SAMPLE_COUNT = 1.0
_MIN_QUANTILE_GAP = 1e-12
_BATCH_SIZE = 32

# For scores that are near 1 for an identical image and near 0 for an image of another class.
_SHOT_EXPONENT = 0.4
_MAX_PRIOR_SHOTS = 10.0
_SCORE_LIMIT = 0.55
_SCORE_DEVIATION = 0.15
_SHOT_PENALTY = 0.1
_CLASS_PENALTY = 0.3


class Prior(NamedTuple):
    """The calibration before any leave-one-out score is seen.

    Attributes:
        scale: The inverse softmax temperature. Its prior is log-normal around this value.
        score_mean: The mean of the normal distribution of the best score of an image of an enrolled class.
        score_deviation: The standard deviation of that distribution.
        shot_exponent: The scale is proportional to a class's example count to this power.
        shot_penalty: The best score is lower by this value divided by the class's example count.
    """

    scale: tf.Tensor
    score_mean: tf.Tensor
    score_deviation: tf.Tensor
    shot_exponent: float = 0.0
    shot_penalty: float = 0.0


class HeldOutScores(NamedTuple):
    """Leave-one-out scores, corrected for the example that their own class lacked.

    Attributes:
        scores: `[N, classes]`, for `Confidence.compute_probabilities`.
        best_scores: `[N]`, for `Confidence.compute_familiarity`.
    """

    scores: tf.Tensor
    best_scores: tf.Tensor


class Confidence(NamedTuple):
    """A fitted calibration.

    Attributes:
        scale: The inverse softmax temperature.
        quantiles: The ascending quantiles of the best score of an image of an enrolled class.
    """

    scale: tf.Tensor
    quantiles: tf.Tensor

    def compute_probabilities(self, scores: tf.Tensor) -> tf.Tensor:
        """Returns the class probabilities for `scores` `[Q, classes]`."""
        return tf.nn.softmax(scores * self.scale)

    def compute_familiarity(self, best_scores: tf.Tensor) -> tf.Tensor:
        """Returns the quantile level of each of `best_scores` `[Q]`, by linear interpolation."""
        gaps = tf.maximum(self.quantiles[1:] - self.quantiles[:-1], _MIN_QUANTILE_GAP)
        ramps = tf.clip_by_value((tf.expand_dims(best_scores, -1) - self.quantiles[:-1]) / gaps, 0, 1)
        return tf.reduce_sum(ramps * np.diff(_QUANTILE_LEVELS), -1) + _QUANTILE_LEVELS[0]


def create_cosine_prior(example_counts: tf.Tensor, one_shot_scale: tf.Tensor | float) -> Prior:
    """Returns the prior for cosine-like scores of classes with float `example_counts` `[classes]`."""
    shot_count = 1 / tf.reduce_mean(1 / example_counts)
    class_count = tf.cast(tf.size(example_counts), tf.float32)
    return Prior(
        scale=one_shot_scale * tf.minimum(shot_count, _MAX_PRIOR_SHOTS) ** _SHOT_EXPONENT,
        score_mean=_SCORE_LIMIT - (_SHOT_PENALTY + _CLASS_PENALTY / class_count) / shot_count,
        score_deviation=_SCORE_DEVIATION,
        shot_exponent=_SHOT_EXPONENT,
        shot_penalty=_SHOT_PENALTY,
    )


def correct_held_out_scores(prior: Prior, scores: tf.Tensor, shot_counts: tf.Tensor) -> HeldOutScores:
    """Corrects leave-one-out `scores` `[N, classes]` of examples whose classes have `shot_counts` `[N]` examples."""
    scale_ratios = (1 - 1 / shot_counts) ** prior.shot_exponent
    penalties = prior.shot_penalty / (shot_counts * (shot_counts - 1))
    return HeldOutScores(scores * scale_ratios[:, None], tf.reduce_max(scores, 1) + penalties)


def fit_confidence(prior: Prior, held_out: HeldOutScores, class_indices: tf.Tensor) -> Confidence:
    """Blends `prior` with the `held_out` scores of examples of `class_indices` `[N]`. With N = 0 it is the prior."""
    scale = _fit_scale(prior, held_out.scores, class_indices)
    return Confidence(scale, _fit_quantiles(prior, held_out.best_scores))


def _fit_scale(prior: Prior, scores: tf.Tensor, class_indices: tf.Tensor) -> tf.Tensor:
    """Returns the scale whose logarithm is the posterior mean over `_LOG_SCALE_GRID`."""
    margins = scores - tf.reduce_max(scores, 1, keepdims=True)
    target_margin = tf.reduce_sum(margins * tf.one_hot(class_indices, tf.shape(scores)[1]))
    scales = prior.scale * tf.exp(_LOG_SCALE_GRID)

    def subtract_log_partitions(start: tf.Tensor, totals: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        logits = scales[:, None, None] * margins[start : start + _BATCH_SIZE]
        return start + _BATCH_SIZE, totals - tf.reduce_sum(tf.math.log(tf.reduce_sum(tf.exp(logits), 2)), 1)

    _, log_likelihoods = tf.while_loop(
        lambda start, _: start < tf.shape(scores)[0],
        subtract_log_partitions,
        (0, scales * target_margin),
        parallel_iterations=1,
    )
    posterior = tf.nn.softmax(log_likelihoods - 0.5 * np.square(_LOG_SCALE_GRID / _LOG_SCALE_DEVIATION))
    return prior.scale * tf.exp(tf.reduce_sum(posterior * _LOG_SCALE_GRID))


def _fit_quantiles(prior: Prior, best_scores: tf.Tensor) -> tf.Tensor:
    """Averages the prior's quantiles with the empirical ones, which have normal tails beyond the extreme scores."""
    sample_count = tf.cast(tf.size(best_scores), tf.float32)
    # The two appended elements keep the indices valid for any sample_count. Their weight is zero.
    sorted_scores = tf.concat([tf.sort(best_scores), [0.0, 0.0]], 0)
    # The score of rank r, counted from 1, is the quantile at level r / (sample_count + 1).
    max_rank = tf.maximum(sample_count, 1)
    ranks = tf.clip_by_value((max_rank + 1) * _QUANTILE_LEVELS, 1, max_rank)
    lower_indices = tf.cast(ranks, tf.int32) - 1
    lower_scores = tf.gather(sorted_scores, lower_indices)
    upper_scores = tf.gather(sorted_scores, lower_indices + 1)
    interpolated = lower_scores + (ranks - tf.floor(ranks)) * (upper_scores - lower_scores)
    standard_quantiles = tf.math.ndtri(_QUANTILE_LEVELS)
    tails = prior.score_deviation * (standard_quantiles - tf.math.ndtri(ranks / (max_rank + 1)))
    prior_quantiles = prior.score_mean + prior.score_deviation * standard_quantiles
    weighted_sum = sample_count * (interpolated + tails) + _PRIOR_SAMPLE_COUNT * prior_quantiles
    return weighted_sum / (sample_count + _PRIOR_SAMPLE_COUNT)
