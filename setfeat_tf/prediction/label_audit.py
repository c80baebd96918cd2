"""Finds enrolled examples whose label is probably wrong."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from setfeat_tf.prediction.results import LeaveOneOut

if TYPE_CHECKING:
    from setfeat_tf.prediction.classifier import Classifier

_BATCH_SIZE = 2048  # Bounds the memory of the probabilities, which have one column for each class.
_MIN_KEPT_EXAMPLES = 2


class SuspectExample(NamedTuple):
    """An example that fits another class better than its own.

    Attributes:
        example_index: Its index into `gallery.examples`.
        path: Its path, or `None` if it was not a file.
        label: The class that it is enrolled in.
        prediction: The most probable class when it is left out.
        probability: The probability of `prediction`.
        label_probability: The probability of `label`.
    """

    example_index: int
    path: str | None
    label: str
    prediction: str
    probability: float
    label_probability: float


def iterate_leave_one_out(classifier: Classifier) -> Iterator[LeaveOneOut]:
    """Yields the leave-one-out results in batches. The only example of a class is omitted."""
    gallery = classifier.gallery
    example_indices = np.flatnonzero(gallery.counts[gallery.class_indices] > 1).tolist()
    for batch in itertools.batched(example_indices, _BATCH_SIZE, strict=False):
        yield classifier.compute_leave_one_out(batch)


def find_suspect_examples(classifier: Classifier) -> list[SuspectExample]:
    """Returns the examples that leave-one-out assigns to another class, in ascending order of `label_probability`.

    A wrong label also distorts the results of other examples. The suspects are therefore classified a second time, by
    a classifier that is fitted without them; `label_probability` is the geometric mean of both results.
    """
    suspects: list[SuspectExample] = []
    for batch in iterate_leave_one_out(classifier):
        suspects += _select_suspects(classifier, batch.example_indices, batch.probabilities)
    by_index = {suspect.example_index: suspect for suspect in _sort_suspects(suspects)}
    gallery = classifier.gallery
    removed_indices = _select_removable_examples(classifier, list(by_index))
    removed_keys = {gallery.examples[index].key for index in removed_indices}
    refitted = type(classifier)(classifier.model, gallery.remove_examples(removed_keys))
    for indices in itertools.batched(removed_indices, _BATCH_SIZE, strict=False):
        first_results = {index: by_index.pop(index) for index in indices}
        probabilities, _ = refitted.classify_sets(gallery.sets[list(indices), 0])
        for suspect in _select_suspects(classifier, indices, probabilities):
            product = suspect.label_probability * first_results[suspect.example_index].label_probability
            by_index[suspect.example_index] = suspect._replace(label_probability=math.sqrt(product))
    return _sort_suspects(list(by_index.values()))


def _select_suspects(
    classifier: Classifier, example_indices: Sequence[int] | np.ndarray, probabilities: np.ndarray
) -> Iterator[SuspectExample]:
    gallery = classifier.gallery
    for index, row in zip(example_indices, probabilities, strict=True):
        label_probability = float(row[gallery.class_indices[index]])
        if label_probability < row.max():
            example = gallery.examples[index]
            prediction = gallery.class_names[row.argmax()]
            yield SuspectExample(
                int(index), example.path, example.label, prediction, float(row.max()), label_probability
            )


def _select_removable_examples(classifier: Classifier, example_indices: list[int]) -> list[int]:
    """Returns the earliest of `example_indices` whose removal leaves `_MIN_KEPT_EXAMPLES` in each class."""
    example_counts = classifier.gallery.counts.copy()
    removable_indices = []
    for index in example_indices:
        class_index = classifier.gallery.class_indices[index]
        if example_counts[class_index] > _MIN_KEPT_EXAMPLES:
            example_counts[class_index] -= 1
            removable_indices.append(index)
    return removable_indices


def _sort_suspects(suspects: list[SuspectExample]) -> list[SuspectExample]:
    return sorted(suspects, key=lambda suspect: (suspect.label_probability, -suspect.probability))
