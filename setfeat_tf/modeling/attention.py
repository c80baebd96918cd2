"""Exact attention in bounded memory, with custom gradients.

With attention weights A = softmax(Q K^T) and their gradient G, the gradient of the scores is A * (G - r), where r
holds the row sums of A * G. Both functions take scaled queries `[B, R, C]` and keys `[B, S, C]`.
"""

import tensorflow as tf

from setfeat_tf.modeling import tiles
from setfeat_tf.modeling.tiles import Tensors, TiledAttention, TileOutputs


def compute_mean_attention(queries: tf.Tensor, keys: tf.Tensor, head_count: int, training: bool) -> tf.Tensor:
    """Returns each head's mean row of attention weights, `[B, head_count, S]`. Row r is of head r % head_count."""
    row_count = queries.shape[1]
    head_mask = tf.one_hot(tf.range(row_count) % head_count, head_count, dtype=queries.dtype)
    head_masks = tf.broadcast_to(head_mask, [tf.shape(queries)[0], row_count, head_count])
    uses_broadcast = tiles.get_profile().fuses_broadcasts

    def sum_rows(weights: tf.Tensor, _queries: tf.Tensor, _keys: tf.Tensor, masks: tf.Tensor) -> TileOutputs:
        # For one head, the LiteRT converter miscompiles this product if it is written with `transpose_a`.
        return TileOutputs(row_sums=[tf.linalg.matrix_transpose(masks) @ weights])

    def backpropagate(
        weights: tf.Tensor, queries: tf.Tensor, keys: tf.Tensor, masks: tf.Tensor, upstream: tf.Tensor
    ) -> TileOutputs:
        if uses_broadcast and queries.shape[1] == row_count:
            weight_gradients = tf.tile(upstream, [1, row_count // head_count, 1])
            row_sums = tf.reduce_sum(tf.cast(weights * weight_gradients, tf.float32), -1, keepdims=True)
            centered = weight_gradients - tf.cast(row_sums, weights.dtype)
        else:
            # G = masks @ upstream has low rank, so G - r is one thin product, which is faster than unfused broadcasts.
            row_sums = tf.reduce_sum(masks * tf.matmul(weights, upstream, transpose_b=True), -1, keepdims=True)
            centered = tf.concat([masks, -row_sums], -1) @ tf.concat([upstream, tf.ones_like(upstream[:, :1])], 1)
        query_gradients, key_gradients = _backpropagate_scores(weights * centered, queries, keys)
        return TileOutputs([query_gradients], [key_gradients])

    @tf.custom_gradient
    def compute_row_sums(queries: tf.Tensor, keys: tf.Tensor) -> tuple:
        attention = TiledAttention(queries, keys, training)

        def compute_gradients(upstream: tf.Tensor) -> Tensors:
            gradients = attention.map_tiles(
                backpropagate,
                per_row_inputs=[head_masks],
                per_image_inputs=[upstream],
                per_row_count=1,
                row_sum_count=1,
            )
            return tf.nest.flatten(gradients)

        outputs = attention.map_tiles(sum_rows, per_row_inputs=[head_masks], row_sum_count=1)
        return outputs.row_sums[0], compute_gradients

    return compute_row_sums(queries, keys) / (row_count // head_count)


def attend_to_keys(queries: tf.Tensor, keys: tf.Tensor, training: bool) -> tf.Tensor:
    """Returns A K, `[B, R, C]`: attention whose values are its keys."""

    def average_keys(weights: tf.Tensor, _queries: tf.Tensor, keys: tf.Tensor) -> TileOutputs:
        return TileOutputs(per_row=[weights @ keys])

    def backpropagate(
        weights: tf.Tensor, queries: tf.Tensor, keys: tf.Tensor, upstream: tf.Tensor, attended: tf.Tensor
    ) -> TileOutputs:
        centered = tf.matmul(upstream, keys, transpose_b=True) - tf.reduce_sum(upstream * attended, -1, keepdims=True)
        query_gradients, key_gradients = _backpropagate_scores(weights * centered, queries, keys)
        value_gradients = tf.matmul(weights, upstream, transpose_a=True)
        return TileOutputs([query_gradients], [key_gradients + value_gradients])

    @tf.custom_gradient
    def attend(queries: tf.Tensor, keys: tf.Tensor) -> tuple:
        attention = TiledAttention(queries, keys, training)
        (attended,) = attention.map_tiles(average_keys, per_row_count=1).per_row

        def compute_gradients(upstream: tf.Tensor) -> Tensors:
            gradients = attention.map_tiles(
                backpropagate, per_row_inputs=[upstream, attended], per_row_count=1, row_sum_count=1
            )
            return tf.nest.flatten(gradients)

        return attended, compute_gradients

    return attend(queries, keys)


def _backpropagate_scores(
    score_gradients: tf.Tensor, queries: tf.Tensor, keys: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the gradients of the queries and of the keys."""
    return tiles.multiply_batches(score_gradients, keys), tiles.multiply_batches(
        score_gradients, queries, transpose_a=True
    )
