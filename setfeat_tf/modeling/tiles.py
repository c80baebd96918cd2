"""Runs a computation over attention weights one tile at a time, so that they never exist for a whole batch."""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from setfeat_tf.runtime import devices

Tensors = Sequence[tf.Tensor]


class TileOutputs(NamedTuple):
    """The results of a computation on attention weights.

    Attributes:
        per_row: Tensors `[B, R, *]`, with one row for each query.
        row_sums: Tensors `[B, *, *]` that are sums over the queries.
    """

    per_row: Tensors = ()
    row_sums: Tensors = ()


TileFn = Callable[..., TileOutputs]


@dataclasses.dataclass(frozen=True)
class TileProfile:
    """The tiling parameters for one type of device.

    Attributes:
        max_scores: The maximum number of attention scores in a tile; `None` disables tiling.
        max_cached_bytes: Weights up to this total size are cached for the gradient; larger ones are recomputed.
        parallel_tiles: The number of tiles that run concurrently.
        max_uncached_scores: A lower limit for tiles whose weights are not cached, which then fit the processor's cache.
        fuses_broadcasts: Whether the compiler fuses elementwise operations, as XLA does.
    """

    max_scores: int | None
    max_cached_bytes: int = 0
    parallel_tiles: int = 1
    max_uncached_scores: float = math.inf
    fuses_broadcasts: bool = False


CPU = TileProfile(max_scores=3_200_000, max_cached_bytes=1_000_000_000, parallel_tiles=2, max_uncached_scores=800_000)
GPU = TileProfile(max_scores=512_000_000, max_cached_bytes=1_100_000_000, fuses_broadcasts=True)
UNTILED = TileProfile(max_scores=None)  # Has no loops, for converters that do not support them.
_profile_override: contextvars.ContextVar[TileProfile | None] = contextvars.ContextVar("profile", default=None)


@contextlib.contextmanager
def use_profile(profile: TileProfile) -> Iterator[None]:
    """Makes code that is traced in this context use `profile`, regardless of the devices."""
    token = _profile_override.set(profile)
    try:
        yield
    finally:
        _profile_override.reset(token)


def get_profile() -> TileProfile:
    """Returns the profile of the enclosing `use_profile`, or else that of the device."""
    return _profile_override.get() or (GPU if devices.has_gpu() else CPU)


def multiply_batches(left: tf.Tensor, right: tf.Tensor, **transposes: bool) -> tf.Tensor:
    """As `tf.matmul`. For a batch of size 1 it uses oneDNN's plain product, which is faster than its batched one."""
    if left.shape[0] == 1:
        return tf.matmul(left[0], right[0], **transposes)[None]
    return tf.matmul(left, right, **transposes)


def compute_attention_weights(queries: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
    """Returns softmax(queries keys^T)."""
    return tf.nn.softmax(multiply_batches(queries, keys, transpose_b=True))


class TiledAttention:
    """The attention weights of `queries` `[B, R, C]` and `keys` `[B, S, C]`, computed in tiles.

    A tile is several whole images, or a chunk of the rows of one image. XLA requires that all tiles have one shape,
    so the last one is zero-padded. In `training`, the first `map_tiles` caches the weights for the second, if they fit.
    """

    def __init__(self, queries: tf.Tensor, keys: tf.Tensor, training: bool) -> None:
        self._profile = get_profile()
        self._queries = queries
        self._keys = keys
        self._row_count = queries.shape[1]
        self._cached_weights: tf.TensorArray | tf.Tensor | None = None

        scores_per_image = self._row_count * keys.shape[1]
        static_batch_size = queries.shape[0]
        total_scores = math.inf if static_batch_size is None else static_batch_size * scores_per_image
        max_scores = self._profile.max_scores or scores_per_image
        fits_cache = total_scores * queries.dtype.size <= self._profile.max_cached_bytes
        self._uses_cache = training and fits_cache and scores_per_image <= max_scores
        if not self._uses_cache:
            max_scores = int(min(max_scores, self._profile.max_uncached_scores))
        self._is_single_tile = self._profile.max_scores is None or total_scores <= max_scores
        self._chunk_count = math.ceil(scores_per_image / max_scores)
        self._chunk_row_count = math.ceil(self._row_count / self._chunk_count)
        if self._is_single_tile:
            return
        self._batch_size = tf.shape(queries)[0] if static_batch_size is None else static_batch_size
        maximum = tf.maximum if static_batch_size is None else max
        self._tile_count = maximum(1, -(-self._batch_size // max(1, max_scores // scores_per_image)))
        self._images_per_tile = maximum(1, -(-self._batch_size // self._tile_count))

    def map_tiles(
        self,
        tile_fn: TileFn,
        *,
        per_row_inputs: Tensors = (),
        per_image_inputs: Tensors = (),
        per_row_count: int = 0,
        row_sum_count: int = 0,
    ) -> TileOutputs:
        """Calls `tile_fn(attention_weights, queries, keys, *per_row_inputs, *per_image_inputs)` on each tile.

        Args:
            tile_fn: Returns the tile's outputs. Rows of zeros in `per_row_inputs` must add nothing to `row_sums`.
            per_row_inputs: Tensors `[B, R, *]`, tiled like the queries.
            per_image_inputs: Tensors `[B, *, *]`, tiled like the keys.
            per_row_count: The length of `per_row` in the result of `tile_fn`.
            row_sum_count: The length of `row_sums` in the result of `tile_fn`.

        Returns:
            The outputs for the whole batch.
        """
        writes_cache = self._uses_cache and self._cached_weights is None
        if self._is_single_tile:
            weights = self._cached_weights
            if weights is None:
                weights = compute_attention_weights(self._queries, self._keys)
            if writes_cache:
                self._cached_weights = weights
            return tile_fn(weights, self._queries, self._keys, *per_row_inputs, *per_image_inputs)

        padded_row_count = self._chunk_count * self._chunk_row_count
        row_inputs = [self._split_tiles(tensor, padded_row_count) for tensor in (self._queries, *per_row_inputs)]
        image_inputs = [self._split_tiles(tensor, tensor.shape[1]) for tensor in (self._keys, *per_image_inputs)]

        def process_tile(index: tf.Tensor, arrays: list[tf.TensorArray]) -> tuple[tf.Tensor, list[tf.TensorArray]]:
            row_tiles = [tensor[index] for tensor in row_inputs]
            image_tiles = [tensor[index] for tensor in image_inputs]
            if self._chunk_count > 1:
                values = self._map_chunks(tile_fn, row_tiles, image_tiles, per_row_count)
            else:
                if self._cached_weights is None:
                    weights = compute_attention_weights(row_tiles[0], image_tiles[0])
                else:
                    weights = self._cached_weights.read(index)
                outputs = tile_fn(weights, row_tiles[0], image_tiles[0], *row_tiles[1:], *image_tiles[1:])
                values = [*outputs.per_row, *outputs.row_sums, weights]
            return index + 1, [array.write(index, value) for array, value in zip(arrays, values)]

        array_count = per_row_count + row_sum_count + (1 if writes_cache else 0)
        arrays = [self._create_array(self._tile_count) for _ in range(array_count)]
        _, arrays = tf.while_loop(
            lambda index, _: index < self._tile_count,
            process_tile,
            (0, arrays),
            parallel_iterations=self._profile.parallel_tiles,
        )
        if writes_cache:
            self._cached_weights = arrays.pop()
        merged = [self._merge_tiles(array.stack()) for array in arrays]
        return TileOutputs([tensor[:, : self._row_count] for tensor in merged[:per_row_count]], merged[per_row_count:])

    def _map_chunks(self, tile_fn: TileFn, row_tiles: Tensors, image_tiles: Tensors, per_row_count: int) -> Tensors:
        """Applies `tile_fn` to one image whose attention weights are larger than a tile."""
        chunk_shape = [self._chunk_count, 1, self._chunk_row_count]
        chunks = [tf.reshape(tensor, [*chunk_shape, tensor.shape[-1]]) for tensor in row_tiles]
        keys, *image_inputs = image_tiles

        def process_chunk(index: tf.Tensor, arrays: list[tf.TensorArray], totals: Tensors) -> tuple:
            queries, *row_inputs = (tensor[index] for tensor in chunks)
            outputs = tile_fn(compute_attention_weights(queries, keys), queries, keys, *row_inputs, *image_inputs)
            sums = [tf.cast(row_sum, tf.float32) for row_sum in outputs.row_sums]
            if totals:
                sums = [total + row_sum for total, row_sum in zip(totals, sums)]
            return index + 1, [array.write(index, value) for array, value in zip(arrays, outputs.per_row)], sums

        # The first chunk runs outside the loop, which gives the totals their shapes.
        arrays = [self._create_array(self._chunk_count) for _ in range(per_row_count)]
        _, arrays, totals = tf.while_loop(
            lambda index, *_: index < self._chunk_count,
            process_chunk,
            process_chunk(tf.constant(0), arrays, []),
            parallel_iterations=1,
        )
        stacks = [array.stack() for array in arrays]
        per_row = [tf.reshape(stack, [1, math.prod(chunk_shape), stack.shape[-1]]) for stack in stacks]
        return [*per_row, *(tf.cast(total, self._keys.dtype) for total in totals)]

    def _create_array(self, size: int | tf.Tensor) -> tf.TensorArray:
        return tf.TensorArray(self._keys.dtype, size, clear_after_read=False)

    def _split_tiles(self, tensor: tf.Tensor, row_count: int) -> tf.Tensor:
        batch_padding = self._tile_count * self._images_per_tile - self._batch_size
        padded = tf.pad(tensor, [[0, batch_padding], [0, row_count - tensor.shape[1]], [0, 0]])
        return tf.reshape(padded, [self._tile_count, self._images_per_tile, row_count, tensor.shape[2]])

    def _merge_tiles(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tensor, [-1, *tensor.shape[2:]])[: self._batch_size]
