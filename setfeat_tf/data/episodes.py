"""Samples episodes, and resolves their shape from the settings and the class sizes."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from setfeat_tf.data.split import MASKED_ID, find_distinct_images
from setfeat_tf.errors import UserError, format_truncated_list

logger = logging.getLogger(__name__)


class Episodes(NamedTuple):
    """A batch of `E` episodes.

    Attributes:
        support: Image indices, `[E, ways, shots]`.
        query: Image indices, `[E, Q]`.
        labels: Each query's class, as an index along the `ways` axis, `[E, Q]`.
    """

    support: np.ndarray
    query: np.ndarray
    labels: np.ndarray


class EpisodeShape(NamedTuple):
    """The number of classes, each number of support images per class, and the number of queries per class."""

    ways: int
    shots: tuple[int, ...]
    queries: int


class EpisodeSampler:
    """Samples classes, then images within each class, uniformly and without replacement.

    Args:
        labels: Each image's class index, `[N]`.
        image_ids: See `Split.image_ids`. A sampled image that is masked, or identical to another in its episode, is
            replaced by another image of its class. The other images and the state of the generator are unaffected.

    Attributes:
        class_sizes: The number of distinct, unmasked images in each class.

    Example:
        >>> sampler = EpisodeSampler(np.repeat([0, 1, 2], 10))
        >>> sampler.sample_episodes(2, 1, 3, count=4, rng=np.random.default_rng(0)).query.shape
        (4, 6)
    """

    def __init__(self, labels: np.ndarray, image_ids: np.ndarray | None = None) -> None:
        self._image_ids = image_ids
        self._sorted_indices = np.argsort(labels, kind="stable")
        self._image_counts = np.bincount(labels)
        self._class_offsets = np.cumsum(self._image_counts) - self._image_counts
        distinct_indices = find_distinct_images(labels, image_ids)
        self.class_sizes = np.bincount(labels[distinct_indices], minlength=len(self._image_counts))
        self._is_distinct = np.zeros(len(labels), bool)
        self._is_distinct[distinct_indices] = True

    def sample_episodes(self, ways: int, shots: int, queries: int, count: int, rng: np.random.Generator) -> Episodes:
        """Samples `count` episodes from the classes that have at least `shots + queries` distinct images."""
        eligible_classes = np.flatnonzero(self.class_sizes >= shots + queries)
        classes = eligible_classes[_sample_without_replacement(np.full(count, len(eligible_classes)), ways, rng)]
        offsets = _sample_without_replacement(self._image_counts[classes], shots + queries, rng)
        indices = self._sorted_indices[self._class_offsets[classes][..., None] + offsets]
        if self._image_ids is not None:
            self._replace_duplicates(indices, classes, self._image_ids, rng)
        labels = np.tile(np.arange(ways, dtype=np.int32).repeat(queries), (count, 1))
        return Episodes(indices[..., :shots], indices[..., shots:].reshape(count, -1), labels)

    def sample_imbalanced_episodes(
        self, ways: int, shots: int, queries: int, count: int, rng: np.random.Generator, alpha: float
    ) -> Episodes:
        """Samples episodes whose `ways * queries` queries have class proportions from Dirichlet(`alpha`).

        Raises:
            UserError: If fewer than `ways` classes are large enough to supply all queries of an episode.
        """
        query_count = ways * queries
        required_size = shots + query_count
        eligible_count = np.count_nonzero(self.class_sizes >= required_size)
        if eligible_count < ways:
            raise UserError(
                f"`imbalance` requires {ways} classes of {required_size} images, but {eligible_count} have that many. "
                "Reduce `queries`."
            )
        if excluded_count := np.count_nonzero(self.class_sizes >= shots + queries) - eligible_count:
            logger.warning("`imbalance` excludes %d classes of fewer than %d images.", excluded_count, required_size)
        support, candidates, labels = self.sample_episodes(ways, shots, query_count, count, rng)
        class_query_counts = rng.multinomial(query_count, rng.dirichlet([alpha] * ways, count))
        is_query = (np.arange(query_count) < class_query_counts[..., None]).reshape(count, -1)
        return Episodes(support, candidates[is_query].reshape(count, -1), labels[is_query].reshape(count, -1))

    def _replace_duplicates(
        self, indices: np.ndarray, classes: np.ndarray, image_ids: np.ndarray, rng: np.random.Generator
    ) -> None:
        """Replaces masked and repeated images in `indices`, `[E, ways, K]`, in place."""
        sorted_ids = np.sort(image_ids[indices])
        has_repeat = (np.diff(sorted_ids) == 0).any(axis=-1)
        invalid_rows = np.argwhere(has_repeat | (sorted_ids[..., 0] == MASKED_ID))
        if not len(invalid_rows):
            return
        (replacement_rng,) = rng.spawn(1)  # Spawning does not advance `rng`.
        for episode, way in invalid_rows:
            row = indices[episode, way]
            row_ids = image_ids[row]
            is_invalid = np.tril(row_ids[:, None] == row_ids, -1).any(axis=1) | (row_ids == MASKED_ID)
            class_index = classes[episode, way]
            start = self._class_offsets[class_index]
            members = self._sorted_indices[start : start + self._image_counts[class_index]]
            is_in_row = (image_ids[members, None] == row_ids).any(axis=1)
            candidates = members[self._is_distinct[members] & ~is_in_row]
            row[is_invalid] = replacement_rng.choice(candidates, is_invalid.sum(), replace=False)


def resolve_episode_shape(
    class_names: Sequence[str],
    class_sizes: np.ndarray,
    requested: tuple[int | None, tuple[int, ...] | None, int | None],
    default: EpisodeShape,
    split_name: str,
    setting_prefix: str = "",
) -> EpisodeShape:
    """Fills in the unset parts of an episode shape, and logs any reduction and the classes that are too small.

    The default shots and queries are kept if at least `ways` classes can supply them. Otherwise they are reduced to
    fit the smallest class, ignoring outliers of under half the median size.

    Args:
        class_names: The split's classes.
        class_sizes: The number of distinct images in each class.
        requested: The ways, shots and queries that the user set; `None` for each that is unset.
        default: The shape to use where the data allows it.
        split_name: The split's name, for messages.
        setting_prefix: The prefix of the three settings' names, for messages.

    Returns:
        A shape that at least `ways` classes can supply.

    Raises:
        UserError: If the split cannot supply a requested value, or any episode.
    """
    requested_ways, requested_shots, requested_queries = requested
    descending_sizes = np.sort(class_sizes[class_sizes >= 2])[::-1]
    if len(descending_sizes) < (requested_ways or 2):
        subject = f"`{setting_prefix}ways={requested_ways}`" if requested_ways else "An episode"
        raise UserError(
            f"{subject} requires {requested_ways or 2} classes of 2 or more distinct images, "
            f"but the {split_name} split has {len(descending_sizes)}."
        )
    full_size = max(requested_shots or default.shots) + (requested_queries or default.queries)
    typical_sizes = descending_sizes[descending_sizes >= min(full_size, np.median(descending_sizes)) / 2]
    ways = requested_ways or min(default.ways, max(2, len(typical_sizes)))
    min_size = max(requested_shots or (1,)) + (requested_queries or 1)
    size = int(descending_sizes[ways - 1])
    if size < min_size:
        raise UserError(
            f"`{setting_prefix}shots` and `{setting_prefix}queries` require {ways} classes of {min_size} images, "
            f"but {split_name} class {class_names[class_sizes.tolist().index(size)]!r} has {size}."
        )
    if size < full_size:
        size = int(typical_sizes[typical_sizes >= min_size].min(initial=size))
    shots = requested_shots or tuple(count for count in default.shots if count + (requested_queries or 1) <= size)
    shape = EpisodeShape(ways, shots, requested_queries or min(default.queries, size - max(shots)))
    if shape != tuple(value or default_value for value, default_value in zip(requested, default)):
        logger.info(
            f"The {split_name} split is too small for the default episodes: "
            f"using {shape.ways}-way {','.join(map(str, shape.shots))}-shot episodes of {shape.queries} queries."
        )
    _log_excluded_classes(class_names, class_sizes, shape, split_name)
    return shape


def _log_excluded_classes(
    class_names: Sequence[str], class_sizes: np.ndarray, shape: EpisodeShape, split_name: str
) -> None:
    shots = max(shape.shots)
    required_size = shots + shape.queries
    # A size of 0 marks a class whose images are all masked, which the code that masked them has logged.
    if excluded := [f"{name} ({size})" for name, size in zip(class_names, class_sizes) if 0 < size < required_size]:
        logger.warning(
            f"Classes of fewer than {required_size} distinct images are excluded from {shots}-shot {split_name} "
            f"episodes ({len(excluded):,} of {len(class_names):,}): {format_truncated_list(excluded)}"
        )


def _sample_without_replacement(sizes: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Returns `count` distinct integers below each of `sizes`, in random order, by a vectorized Floyd's algorithm."""
    samples = np.empty((*sizes.shape, count), np.int64)
    for index in range(count):
        max_values = sizes - count + index
        candidates = rng.integers(max_values + 1)
        is_repeat = (samples[..., :index] == candidates[..., None]).any(axis=-1)
        samples[..., index] = np.where(is_repeat, max_values, candidates)
    return rng.permuted(samples, axis=-1)
