"""tf.data pipelines of batches and episodes.

A step's images and random values depend only on the seed and the step index. Each replica takes its shard of that
one global sample, so a run can resume at any step, on any number of replicas.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from setfeat_tf.data.augmentation import RANDOM_VALUE_COUNT
from setfeat_tf.data.episodes import EpisodeSampler, EpisodeShape

ORIENTATION_COUNT = 8  # Four rotations, each mirrored or not.
_ORDER_STREAM, _EPISODE_STREAM, _AUGMENTATION_STREAM = range(3)
_PREFETCHED_STEPS = 8


class Batch(NamedTuple):
    """One replica's input for one step. With E episodes of N images, B is E * N.

    Attributes:
        images: `[B, size, size, 3]`, from 0 to 255: uint8 from the pipeline, and augmented float32 in a task.
        labels: int32 class indices `[B]`; for episodes `[E, N]`, counted within each episode.
        support_masks: For episodes, boolean `[E, T, N]`: T divisions of each episode into support (true) and queries.
            Empty in pretraining.
        precomputed: Per-image arrays `[B, ...]` by name, such as a teacher's sets.
        random_values: The randomness of the augmentation, `[B, RANDOM_VALUE_COUNT]`.
    """

    images: Any
    labels: Any
    support_masks: Any
    precomputed: dict[str, Any]
    random_values: Any


class Sample(NamedTuple):
    """The item indices of one global step, with their `labels` and `support_masks`. Replicas divide axis 0."""

    item_indices: np.ndarray
    labels: np.ndarray
    support_masks: np.ndarray


class BatchSampler(Protocol):
    """Chooses the items of each step."""

    def sample(self, step: int) -> Sample:
        """Returns the same sample whenever it is called with the same `step`."""


def expand_orientation_labels(labels: np.ndarray) -> np.ndarray:
    """Makes each orientation of a class another class. Of N images, item i is image i % N in orientation i // N."""
    return (labels * ORIENTATION_COUNT + np.arange(ORIENTATION_COUNT, dtype=np.int32)[:, None]).ravel()


class ShuffledBatchSampler:
    """Samples every item once in each pass, in a new order."""

    def __init__(self, labels: np.ndarray, batch_size: int, seed: int) -> None:
        self._labels = labels
        self._batch_size = batch_size
        self._get_order = functools.lru_cache(maxsize=4)(
            lambda epoch: np.random.default_rng([seed, _ORDER_STREAM, epoch]).permutation(len(labels))
        )

    def sample(self, step: int) -> Sample:
        positions = np.arange(step * self._batch_size, (step + 1) * self._batch_size)
        epochs, offsets = np.divmod(positions, len(self._labels))
        parts = [self._get_order(epoch)[offsets[epochs == epoch]] for epoch in range(epochs[0], epochs[-1] + 1)]
        item_indices = np.concatenate(parts)
        return Sample(item_indices, self._labels[item_indices], np.zeros(0, bool))


class EpisodeBatchSampler:
    """Samples whole episodes of `shape.ways` classes, with their support and query images.

    Args:
        sampler: Samples the classes and the images.
        shape: The episode shape, with one shot count.
        episode_count: The number of episodes in a step.
        is_dense: Whether each class's images serve as support in turn, instead of only the first ones.
        seed: The run's seed.
    """

    def __init__(
        self, sampler: EpisodeSampler, shape: EpisodeShape, episode_count: int, is_dense: bool, seed: int
    ) -> None:
        self._sampler = sampler
        self._shape = shape
        self._episode_count = episode_count
        self._seed = seed
        # An episode lists the support of every class, then the queries of every class.
        (shots,) = shape.shots
        images_per_class = shots + shape.queries
        ways = np.arange(shape.ways, dtype=np.int32)
        labels = np.concatenate([ways.repeat(shots), ways.repeat(shape.queries)])
        self._labels = np.tile(labels, (episode_count, 1))
        index_in_class = np.concatenate(
            [np.tile(np.arange(shots), shape.ways), np.tile(np.arange(shots, images_per_class), shape.ways)]
        )
        turns = np.arange(images_per_class // shots if is_dense else 1)
        self._support_masks = np.tile(index_in_class // shots == turns[:, None], (episode_count, 1, 1))

    def sample(self, step: int) -> Sample:
        rng = np.random.default_rng([self._seed, _EPISODE_STREAM, step])
        ways, (shots,), queries = self._shape
        episodes = self._sampler.sample_episodes(ways, shots, queries, self._episode_count, rng)
        item_indices = np.hstack([episodes.support.reshape(self._episode_count, -1), episodes.query])
        return Sample(item_indices, self._labels, self._support_masks)


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Feeds one training phase.

    Attributes:
        pixels: The cached training images, uint8 `[N, size, size, 3]`.
        sampler: Chooses each step's items.
        seed: The run's seed.
        precomputed: Arrays `[N, ...]` by name, whose rows go into `Batch.precomputed`.
    """

    pixels: np.ndarray
    sampler: BatchSampler
    seed: int
    precomputed: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def create_dataset(self, first_step: int, context: tf.distribute.InputContext) -> tf.data.Dataset:
        """Returns an infinite dataset that yields, for each step, one `Batch` for each replica of this worker."""
        replica_count = context.num_replicas_in_sync
        local_replica_count = replica_count // context.num_input_pipelines
        first_replica = context.input_pipeline_id * local_replica_count

        # The replicas of a worker share each step's sample. Sampling holds the GIL, and copying pixels does not.
        sample_step = functools.lru_cache(_PREFETCHED_STEPS)(self.sampler.sample)

        def load_arrays(element_index: int) -> list[np.ndarray]:
            step_offset, local_replica = divmod(int(element_index), local_replica_count)
            step = first_step + step_offset
            return tf.nest.flatten(
                self._load_shard(sample_step(step), step, first_replica + local_replica, replica_count)
            )

        template = self._load_shard(sample_step(first_step), first_step, first_replica, replica_count)
        specs = [tf.TensorSpec(array.shape, array.dtype) for array in tf.nest.flatten(template)]

        def load_batch(element_index: tf.Tensor) -> Batch:
            tensors = tf.numpy_function(load_arrays, [element_index], [spec.dtype for spec in specs], stateful=False)
            tensors = [tf.ensure_shape(tensor, spec.shape) for tensor, spec in zip(tensors, specs)]
            return tf.nest.pack_sequence_as(template, tensors)

        load_batch = tf.autograph.experimental.do_not_convert(load_batch)
        dataset = tf.data.Dataset.counter().map(load_batch, num_parallel_calls=2 * local_replica_count)
        return dataset.prefetch(_PREFETCHED_STEPS * local_replica_count)

    def _load_shard(self, sample: Sample, step: int, replica: int, replica_count: int) -> Batch:
        rng = np.random.default_rng([self.seed, _AUGMENTATION_STREAM, step])
        random_values = rng.random((sample.item_indices.size, RANDOM_VALUE_COUNT), np.float32)

        def get_shard(array: np.ndarray) -> np.ndarray:
            shard_size = len(array) // replica_count
            return array[replica * shard_size : (replica + 1) * shard_size]

        orientations, image_indices = np.divmod(get_shard(sample.item_indices).ravel(), len(self.pixels))
        images = np.take(np.asarray(self.pixels), image_indices, 0)
        for orientation in set(orientations.tolist()) - {0}:
            rotated = np.rot90(images[orientations == orientation], orientation % 4, (1, 2))
            images[orientations == orientation] = rotated[:, :, ::-1] if orientation >= 4 else rotated
        return Batch(
            images=images,
            labels=get_shard(sample.labels),
            support_masks=get_shard(sample.support_masks),
            precomputed={name: np.take(np.asarray(rows), image_indices, 0) for name, rows in self.precomputed.items()},
            random_values=get_shard(random_values),
        )
