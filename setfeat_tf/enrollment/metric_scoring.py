"""Scores a query by the model's own `SetMetric` against each class's mean set."""

from typing import NamedTuple

import tensorflow as tf

from setfeat_tf.enrollment.confidence import Prior, create_cosine_prior
from setfeat_tf.modeling.calibration import Calibration
from setfeat_tf.modeling.metrics import SetMetric
from setfeat_tf.modeling.prototypes import compute_prototypes

_ONE_SHOT_SCALE = 4.0
_MAX_REFERENCE_CLASSES = 128
_MIN_UNIT = 1e-6
# A logistic distribution of scale 1 and a normal one of this deviation have the same 10th percentile.
_DEVIATION_PER_LOGISTIC_SCALE = 1.7145


class MetricScorer(NamedTuple):
    """The state of a `MetricFit` that scoring needs. A score is `(similarity - offset) / unit`.

    Attributes:
        metric: The set similarity.
        prototypes: `[classes, M, D]`.
        offsets: `[classes]`.
        units: `[classes]`.
    """

    metric: SetMetric
    prototypes: tf.Tensor
    offsets: tf.Tensor
    units: tf.Tensor

    def __call__(self, query_sets: tf.Tensor) -> tf.Tensor:
        """Returns the scores `[Q, classes]` of `query_sets` `[Q, M, D]`."""
        return (self.metric(query_sets, self.prototypes) - self.offsets) / self.units

    def compare_sets(self, query_sets: tf.Tensor, other_sets: tf.Tensor) -> tf.Tensor:
        """Returns the similarities `[Q, N]` between `query_sets` `[Q, M, D]` and `other_sets` `[N, M, D]`."""
        return self.metric(query_sets, other_sets)


class MetricFit:
    """The prototypes of a support set, with their leave-one-out scores.

    Args:
        support_sets: `[S, M, D]`.
        class_indices: int32 `[S]`. Every class has at least one example.
        class_count: The number of classes.
        metric: The set similarity.
        calibration: The model's calibration. Without one, the scale of the scores is estimated from the prototypes.

    Attributes:
        scorer: Scores queries.
        prior: The prior calibration of the scores.
    """

    def __init__(
        self,
        support_sets: tf.Tensor,
        class_indices: tf.Tensor,
        class_count: int | tf.Tensor,
        metric: SetMetric,
        calibration: Calibration | None,
    ) -> None:
        self._sets = support_sets
        self._class_indices = class_indices
        self._example_counts = tf.math.bincount(class_indices, dtype=tf.float32)
        prototypes = compute_prototypes(support_sets, class_indices, class_count)
        if calibration is None:
            offset, unit = _estimate_similarity_range(metric, prototypes)
            units = unit * tf.ones_like(self._example_counts)
            self._max_similarity = offset + unit
            self._held_out_units = units
            self.prior = create_cosine_prior(self._example_counts, _ONE_SHOT_SCALE)
        else:
            units = calibration.interpolate(self._example_counts).center
            self._max_similarity = metric.get_max_similarity(tuple(support_sets.shape[1:]))
            self._held_out_units = calibration.interpolate(tf.maximum(self._example_counts - 1, 1)).center
            typical = calibration.interpolate(1 / tf.reduce_mean(1 / self._example_counts))
            self.prior = Prior(typical.scale, 0.0, _DEVIATION_PER_LOGISTIC_SCALE * typical.spread)
        self.scorer = MetricScorer(metric, prototypes, self._max_similarity - units, units)

    def score_held_out(self, example_indices: tf.Tensor) -> tf.Tensor:
        """Returns the scores `[B, classes]` of examples, each with its class's prototype computed without it."""
        sets = tf.gather(self._sets, example_indices)
        class_indices = tf.gather(self._class_indices, example_indices)
        counts = tf.gather(self._example_counts, class_indices)[:, None, None]
        prototypes = tf.gather(self.scorer.prototypes, class_indices)
        held_out_prototypes = prototypes + (prototypes - sets) / tf.maximum(counts - 1, 1)
        distances = self._max_similarity - self.scorer.metric(sets[:, None], held_out_prototypes[:, None])[:, 0]
        own_scores = 1 - distances / tf.gather(self._held_out_units, class_indices)[:, None]
        is_own_class = class_indices[:, None] == tf.range(tf.size(self._example_counts))
        return tf.where(is_own_class, own_scores, self.scorer(sets))


def _estimate_similarity_range(metric: SetMetric, prototypes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the mean similarity between classes, and the mean excess of a class's similarity to itself."""
    prototypes = prototypes[:_MAX_REFERENCE_CLASSES]
    class_count = tf.cast(tf.shape(prototypes)[0], tf.float32)
    similarities = metric(prototypes, prototypes)
    trace = tf.linalg.trace(similarities)
    between_classes = tf.math.divide_no_nan(tf.reduce_sum(similarities) - trace, class_count * (class_count - 1))
    # A single class is compared with a permutation of its own features instead.
    permuted = metric(prototypes[:1], tf.roll(prototypes[:1], 1, -1))[0, 0]
    offset = tf.where(class_count > 1, between_classes, permuted)
    return offset, tf.maximum(trace / class_count - offset, _MIN_UNIT * (1 + tf.abs(offset)))
