"""Class prototypes."""

import tensorflow as tf


def compute_prototypes(sets: tf.Tensor, class_indices: tf.Tensor, class_count: int | tf.Tensor) -> tf.Tensor:
    """Computes each class's mean set, vector by vector.

    Args:
        sets: Float `[..., N, M, D]`.
        class_indices: Integer `[..., N]`, with the same leading axes. An item whose index is out of range is ignored.
        class_count: The number of classes.

    Returns:
        `[..., class_count, M, D]`. A class without items has a prototype of zeros.
    """
    sets = tf.convert_to_tensor(sets)
    class_indices = tf.cast(class_indices, tf.int32)
    leading_shape = tf.shape(class_indices)[:-1]
    group_count = tf.reduce_prod(leading_shape)
    offsets = tf.reshape(tf.range(group_count), leading_shape)[..., None] * class_count
    segment_ids = tf.where((class_indices >= 0) & (class_indices < class_count), class_indices + offsets, -1)
    means = tf.math.unsorted_segment_mean(sets, segment_ids, group_count * class_count)
    prototypes = tf.reshape(means, tf.concat([leading_shape, [class_count], tf.shape(sets)[-2:]], 0))
    static_count = class_count if isinstance(class_count, int) else None
    return tf.ensure_shape(prototypes, [*sets.shape[:-3], static_count, *sets.shape[-2:]])
