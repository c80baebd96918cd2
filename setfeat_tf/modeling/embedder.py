"""Runs an encoder over many images, in bounded batches, on every replica."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tqdm

from setfeat_tf.modeling.backbones.shared_blocks import share_block_functions
from setfeat_tf.modeling.encoder import SetEncoder
from setfeat_tf.runtime import devices

_CPU_BATCH_PIXELS = 32 * 84 * 84
_GPU_BATCH_PIXELS = 256 * 84 * 84


class Embedder:
    """Computes the sets of resized images. The batches, and so the results, do not depend on the replica count.

    Args:
        encoder: The encoder.
        strategy: The strategy that `encoder` was built under, if any. All its workers must make the same calls.
        views: `centre` for the center crop, `flip` for its mirror image too, or `crops` for five crops of both.
            An image's set is the mean over its views.
        allow_bfloat16: Whether the blocks of a float32 transformer compute in bfloat16. It is also an attribute.

    Attributes:
        batch_size: The maximum number of images that a replica embeds at once.
    """

    def __init__(
        self,
        encoder: SetEncoder,
        strategy: tf.distribute.Strategy | None = None,
        views: str = "centre",
        allow_bfloat16: bool = False,
    ) -> None:
        image_size = encoder.image_size
        self._uses_xla = devices.has_gpu()
        self.batch_size = max(1, (_GPU_BATCH_PIXELS if self._uses_xla else _CPU_BATCH_PIXELS) // image_size**2)
        self.allow_bfloat16 = allow_bfloat16
        self._encoder = encoder
        self._views = views
        self._strategy = strategy or tf.distribute.get_strategy()
        self._embed_batch = tf.function(
            share_block_functions(encoder.encode_resized, encoder, allow_bfloat16),
            input_signature=None if self._uses_xla else [tf.TensorSpec([None, image_size, image_size, 3], tf.uint8)],
            jit_compile=self._uses_xla,
            autograph=False,
        )
        self._embed_shards = tf.function(self._embed_on_replicas, autograph=False)

    def __call__(self, images: np.ndarray | Sequence[Any], image_indices: np.ndarray | None = None) -> np.ndarray:
        """Embeds images.

        Args:
            images: uint8 `[N, size, size, 3]`, or N images, where `size` is at least the encoder's `image_size`.
            image_indices: The images to embed. Defaults to all.

        Returns:
            Float32 `[len(image_indices), M, D]`.
        """
        image_indices = np.arange(len(images)) if image_indices is None else image_indices
        image_count = len(image_indices)
        sets = np.empty((image_count, *self._encoder.set_shape), np.float32)
        stride = self.batch_size * self._strategy.num_replicas_in_sync
        with tqdm.tqdm(desc="embedding", total=image_count, unit="image", leave=False, disable=None, delay=1) as bar:
            for start in range(0, image_count, stride):
                batch = np.stack([images[index] for index in image_indices[start : start + stride]])
                view_sets = [self._embed_view(view, image_count)[: len(batch)] for view in self._create_views(batch)]
                sets[start : start + stride] = np.mean(view_sets, 0)
                bar.update(len(batch))
        return sets

    def _embed_on_replicas(self, shards: Any, image_counts: Any) -> tf.Tensor:
        return self._strategy.gather(self._strategy.run(self._embed_shard, (shards, image_counts)), 0)

    def _embed_shard(self, pixels: tf.Tensor, image_count: tf.Tensor) -> tf.Tensor:
        if self._uses_xla:
            return self._embed_batch(pixels)
        sets = tf.pad(self._embed_batch(pixels[:image_count]), [[0, self.batch_size - image_count], [0, 0], [0, 0]])
        return tf.ensure_shape(sets, [self.batch_size, *self._encoder.set_shape])

    def _distribute_rows(self, array: np.ndarray) -> Any:
        return self._strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(array[context.replica_id_in_sync_group])
        )

    def _create_views(self, images: np.ndarray) -> list[np.ndarray]:
        crops = [self._encoder.preprocessing.crop_center(images)]
        if self._views == "centre":
            return crops
        if self._views == "crops":
            edges = (slice(self._encoder.image_size), slice(-self._encoder.image_size, None))
            crops += [images[:, rows, columns] for rows in edges for columns in edges]
        return [*crops, *(crop[:, :, ::-1] for crop in crops)]

    def _embed_view(self, pixels: np.ndarray, image_count: int) -> np.ndarray:
        """Returns at least `len(pixels)` sets; the extra ones are padding."""
        replica_count = self._strategy.num_replicas_in_sync
        if replica_count > 1:
            # All shards have one shape, so that every worker traces the same collectives.
            padded = np.resize(pixels, (replica_count, self.batch_size, *pixels.shape[1:]))
            image_counts = np.clip(len(pixels) - self.batch_size * np.arange(replica_count), 1, self.batch_size)
            return self._embed_shards(self._distribute_rows(padded), self._distribute_rows(image_counts)).numpy()
        if self._uses_xla:
            # XLA compiles for seconds at each new shape, so only three batch sizes are used.
            padded_size = min(size for size in (1, 16, self.batch_size) if size >= min(image_count, self.batch_size))
            if padded_size != len(pixels):
                pixels = np.resize(pixels, (padded_size, *pixels.shape[1:]))
        return self._embed_batch(pixels).numpy()
