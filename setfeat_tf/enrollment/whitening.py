"""Scores a query by its cosine to each class mean, after whitening by the scatter within the classes.

An image's vectors are normalized, weighted and concatenated into one row of F features. With R the support rows minus
their class means, the inner product of two centered rows is `x^T (I + R^T R / ridge)^-1 y`. That inverse is held as
`I - B^T B`, where B, the `damping` matrix, has at most F rows and needs only a Cholesky factorization.
"""

from typing import NamedTuple

import tensorflow as tf

from setfeat_tf.modeling.prototypes import compute_prototypes

_MIN_RIDGE = 1e-4
_MIN_DISTANCE = 1e-4
_MIN_SQUARED_NORM = 1e-12
_RELATIVE_JITTER = 1e-6


class WhitenedScorer(NamedTuple):
    """The float32 state of a `WhitenedFit` that scoring needs.

    Attributes:
        vector_weights: `[M]`.
        center: `[F]`.
        damping: `[rank, F]`.
        class_weights: `[classes, F]`. The dot product with a centered row is its inner product with the normalized
            class mean.
    """

    vector_weights: tf.Tensor
    center: tf.Tensor
    damping: tf.Tensor
    class_weights: tf.Tensor

    def __call__(self, query_sets: tf.Tensor) -> tf.Tensor:
        """Returns the cosines `[Q, classes]` of `query_sets` `[Q, M, D]`."""
        queries = _concatenate_vectors(query_sets, self.vector_weights) - self.center
        damped = tf.matmul(queries, self.damping, transpose_b=True)
        squared_norms = tf.reduce_sum(queries * queries, -1, True) - tf.reduce_sum(damped * damped, -1, True)
        products = tf.matmul(queries, self.class_weights, transpose_b=True)
        return products * tf.math.rsqrt(tf.maximum(squared_norms, _MIN_SQUARED_NORM))

    def compare_sets(self, query_sets: tf.Tensor, other_sets: tf.Tensor) -> tf.Tensor:
        """Returns the cosines `[Q, N]` between `query_sets` `[Q, M, D]` and `other_sets` `[N, M, D]`."""
        rows = _concatenate_vectors(other_sets, self.vector_weights) - self.center
        return self._replace(class_weights=_compute_class_weights(rows, self.damping))(query_sets)


class WhitenedFit:
    """The whitening of a support set, in float64, with its closed-form leave-one-out scores.

    Args:
        support_sets: `[S, V, M, D]`. View 0 is the view of a query.
        class_indices: int32 `[S]`. Every class has at least one example.
        class_count: The number of classes.
        vector_weights: `[M]`.
        shrinkage: The ridge, as a multiple of the mean squared norm of the centered rows.

    Attributes:
        scorer: Scores queries.
    """

    def __init__(
        self,
        support_sets: tf.Tensor,
        class_indices: tf.Tensor,
        class_count: int | tf.Tensor,
        vector_weights: tf.Tensor,
        shrinkage: tf.Tensor | float,
    ) -> None:
        self._rows = _concatenate_vectors(support_sets, vector_weights)
        self._class_indices = class_indices
        self._example_counts = tf.math.bincount(class_indices, dtype=tf.float64)
        means = tf.reduce_mean(compute_prototypes(self._rows, class_indices, class_count), 1)
        # The origin counts as one more class, so that the centered mean of a single class is not zero.
        self._center_weight = 1 / tf.cast(class_count + 1, tf.float64)
        center = tf.reduce_sum(means, 0) * tf.cast(self._center_weight, tf.float32)
        variance = tf.reduce_mean(tf.reduce_sum(tf.math.squared_difference(self._rows, center), -1))
        self._ridge = tf.cast(tf.maximum(shrinkage * variance, _MIN_RIDGE), tf.float64)
        residuals = tf.reshape(self._rows - tf.gather(means, class_indices)[:, None], [-1, means.shape[-1]])
        self._damping = _compute_damping(tf.cast(residuals, tf.float64), self._ridge)
        self._center = tf.cast(center, tf.float64)
        self._prototypes = tf.cast(means, tf.float64) - self._center
        preconditioned = _precondition(self._prototypes, self._damping)
        self._squared_norms = tf.reduce_sum(preconditioned * self._prototypes, -1)
        class_weights = _normalize_rows(preconditioned, self._squared_norms)
        self.scorer = WhitenedScorer(
            vector_weights, center, tf.cast(self._damping, tf.float32), tf.cast(class_weights, tf.float32)
        )

    def score_held_out(self, example_indices: tf.Tensor) -> tf.Tensor:
        """Returns the cosines `[B, classes]` of examples, each under a fit without that example and its views.

        The vector weights and the ridge are held fixed. The scatter matrix has a downdate of rank V, which the
        Woodbury identity applies.
        """
        class_indices = tf.gather(self._class_indices, example_indices)
        views = tf.cast(tf.gather(self._rows, example_indices), tf.float64) - self._center
        counts = tf.gather(self._example_counts, class_indices)[:, None]
        remaining_counts = tf.maximum(counts - 1, 1)
        view_means = tf.reduce_mean(views, 1)
        offsets = view_means - tf.gather(self._prototypes, class_indices)
        downdates = views + (tf.sqrt(counts / remaining_counts) * offsets - view_means)[:, None]
        # The removal subtracts `steps` from the example's class mean, and `center_weight * steps` from the center.
        # Each refitted prototype is therefore the prototype plus a coefficient times `steps`.
        steps = offsets / remaining_counts
        queries = views[:, 0] + self._center_weight * steps
        coefficients = self._center_weight - tf.one_hot(class_indices, tf.size(self._example_counts), dtype=tf.float64)

        # Axis 1 holds the query, the step, and the V downdate rows.
        probes = tf.concat([queries[:, None], steps[:, None], downdates], 1)
        preconditioned = _precondition(probes, self._damping)
        gram = tf.matmul(preconditioned, probes, transpose_b=True)
        original_products = tf.tensordot(preconditioned, self._prototypes, [[2], [1]])
        products = original_products + gram[:, :, 1:2] * coefficients[:, None]

        capacitance = self._ridge * tf.eye(views.shape[1], dtype=tf.float64) - gram[:, 2:, 2:]
        factor = tf.linalg.cholesky(capacitance)
        query_terms = tf.linalg.triangular_solve(factor, gram[:, 2:, :1])
        class_terms = tf.linalg.triangular_solve(factor, products[:, 2:])
        numerators = products[:, 0] + tf.reduce_sum(query_terms * class_terms, 1)
        query_norms = gram[:, 0, :1] + tf.reduce_sum(tf.square(query_terms), 1)
        class_norms = self._squared_norms + coefficients * (original_products[:, 1] + products[:, 1])
        class_norms += tf.reduce_sum(tf.square(class_terms), 1)
        cosines = numerators * tf.math.rsqrt(tf.maximum(query_norms * class_norms, _MIN_SQUARED_NORM**2))
        return tf.cast(cosines, tf.float32)


def compute_patch_weight(
    support_sets: tf.Tensor, class_indices: tf.Tensor, class_count: int | tf.Tensor, class_token_index: int
) -> tf.Tensor:
    """Returns the weight, from 0 to 1, of the vectors that pool patches, relative to the class token.

    The weight is high if the class token is similar across classes, or if it is noisier than the other vectors. Noise
    is the distance between two views of one image, divided by the distance between classes.

    Args:
        support_sets: `[S, 2, M, D]`.
        class_indices: int32 `[S]`.
        class_count: The number of classes. With one class the weight is 0.
        class_token_index: The index of the class token among the M vectors.
    """
    vectors = tf.math.l2_normalize(support_sets, -1)
    means = compute_prototypes(vectors[:, 0], class_indices, class_count)
    pair_count = tf.cast(class_count, tf.float32) * tf.cast(class_count - 1, tf.float32)
    pair_sums = tf.reduce_sum(tf.square(tf.reduce_sum(means, 0)), -1) - tf.reduce_sum(tf.square(means), [0, 2])
    class_similarities = tf.math.divide_no_nan(pair_sums, pair_count)
    class_distances = tf.maximum(1 - class_similarities, _MIN_DISTANCE)
    view_similarities = tf.reduce_mean(tf.reduce_sum(vectors[:, 0] * vectors[:, 1], -1), 0)
    view_distances = tf.maximum(1 - view_similarities, _MIN_DISTANCE)
    is_patch = 1 - tf.one_hot(class_token_index, support_sets.shape[2])
    token_noise = view_distances[class_token_index] / class_distances[class_token_index]
    inverse_patch_noise = tf.math.divide_no_nan(
        tf.reduce_sum(is_patch * class_distances), tf.reduce_sum(is_patch * view_distances)
    )
    return tf.clip_by_value(class_similarities[class_token_index] * token_noise * inverse_patch_noise, 0, 1)


def _concatenate_vectors(sets: tf.Tensor, vector_weights: tf.Tensor) -> tf.Tensor:
    """Converts sets `[N, ..., M, D]` to rows `[N, ..., M * D]`."""
    weighted = tf.math.l2_normalize(sets, -1) * vector_weights[:, None]
    return tf.reshape(weighted, [-1, *weighted.shape[1:-2], weighted.shape[-2] * weighted.shape[-1]])


def _compute_damping(residuals: tf.Tensor, ridge: tf.Tensor) -> tf.Tensor:
    """Returns B such that `I - B^T B` is the inverse of `I + residuals^T residuals / ridge`."""
    feature_count = residuals.shape[1]

    def compress_residuals() -> tf.Tensor:
        """Returns `feature_count` rows with the same scatter matrix."""
        jitter = _RELATIVE_JITTER * ridge * tf.eye(feature_count, dtype=tf.float64)
        return tf.transpose(tf.linalg.cholesky(tf.matmul(residuals, residuals, transpose_a=True) + jitter))

    rows = tf.cond(tf.shape(residuals)[0] > feature_count, compress_residuals, lambda: residuals)
    gram = tf.matmul(rows, rows, transpose_b=True) + ridge * tf.eye(tf.shape(rows)[0], dtype=tf.float64)
    return tf.linalg.triangular_solve(tf.linalg.cholesky(gram), rows)


def _precondition(rows: tf.Tensor, damping: tf.Tensor) -> tf.Tensor:
    """Multiplies `rows` `[..., F]` by `I - damping^T damping`."""
    flat_rows = tf.reshape(rows, [-1, rows.shape[-1]])
    correction = tf.matmul(tf.matmul(flat_rows, damping, transpose_b=True), damping)
    return rows - tf.reshape(correction, tf.shape(rows))


def _compute_class_weights(rows: tf.Tensor, damping: tf.Tensor) -> tf.Tensor:
    preconditioned = _precondition(rows, damping)
    return _normalize_rows(preconditioned, tf.reduce_sum(preconditioned * rows, -1))


def _normalize_rows(rows: tf.Tensor, squared_norms: tf.Tensor) -> tf.Tensor:
    return rows * tf.math.rsqrt(tf.maximum(squared_norms, _MIN_SQUARED_NORM))[:, None]
