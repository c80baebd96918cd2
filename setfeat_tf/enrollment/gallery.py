"""The enrolled examples. Each keeps its sets, so that adding or removing one embeds no other."""

import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from setfeat_tf.errors import UserError

type ExampleKey = tuple[str, str]


class Example(NamedTuple):
    """An enrolled image.

    Attributes:
        label: Its class name.
        path: Its absolute path, or `None` for an image that was not a file.
        digest: A hash of its resized pixels. Images with equal digests are identical to the model.
    """

    label: str
    path: str | None
    digest: str

    @property
    def key(self) -> ExampleKey:
        """The identity of the example in a gallery."""
        return self.label, self.digest


class Gallery:
    """An immutable collection of distinct examples. Its order does not depend on how it was assembled.

    Args:
        fingerprint: The fingerprint of the model that computed the sets.
        entries: By `Example.key`, each example and its sets `[V, M, D]`.
    """

    def __init__(self, fingerprint: str, entries: Mapping[ExampleKey, tuple[Example, np.ndarray]]) -> None:
        self.fingerprint = fingerprint
        self.entries = entries

    @classmethod
    def from_examples(cls, fingerprint: str, examples: Iterable[Example], sets: Iterable[np.ndarray]) -> Gallery:
        """Builds a gallery from examples and their sets `[V, M, D]`. Of equal keys, the last is kept."""
        pairs = zip(examples, sets, strict=True)
        return cls(fingerprint, {example.key: (example, example_sets) for example, example_sets in pairs})

    @functools.cached_property
    def examples(self) -> tuple[Example, ...]:
        """The examples, sorted by label and digest."""
        return tuple(self.entries[key][0] for key in sorted(self.entries))

    @functools.cached_property
    def sets(self) -> np.ndarray:
        """Float32 `[examples, V, M, D]`. View 0 is the view of a query."""
        return np.stack([self.entries[example.key][1] for example in self.examples])

    @functools.cached_property
    def class_names(self) -> tuple[str, ...]:
        """The distinct labels, sorted."""
        return tuple(sorted({label for label, _ in self.entries}))

    @functools.cached_property
    def class_indices(self) -> np.ndarray:
        """Each example's index into `class_names`."""
        indices = {name: index for index, name in enumerate(self.class_names)}
        return np.array([indices[example.label] for example in self.examples], np.int32)

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """Each class's example count."""
        return np.bincount(self.class_indices).astype(np.int32)

    def merge_examples(self, other: Gallery) -> Gallery:
        """Returns the union. An example that both hold takes its path from `other`, if it has one there.

        Raises:
            UserError: If `other` adds an image that is also enrolled under another label.
        """
        entries = dict(self.entries)
        added_by_digest: dict[str, Example] = {}
        for key, (example, example_sets) in other.entries.items():
            if key not in entries:
                entries[key] = (example, example_sets)
                added_by_digest[example.digest] = example
            elif example.path is not None:
                entries[key] = (example, entries[key][1])
        for label, digest in entries:
            if digest in added_by_digest and label != added_by_digest[digest].label:
                raise _create_label_conflict_error(entries[label, digest][0], added_by_digest[digest])
        return Gallery(self.fingerprint, entries)

    def remove_examples(self, keys: Collection[ExampleKey]) -> Gallery:
        """Returns the gallery without the examples that have one of `keys`."""
        return Gallery(self.fingerprint, {key: entry for key, entry in self.entries.items() if key not in keys})

    def select_examples(self, keys: Collection[ExampleKey]) -> Gallery:
        """Returns a gallery of the examples that have one of `keys`."""
        return Gallery(self.fingerprint, {key: self.entries[key] for key in keys if key in self.entries})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.fingerprint, self.entries)


def _create_label_conflict_error(first: Example, second: Example) -> UserError:
    first_name, second_name = (
        f"{example.path or 'an image in memory'} (label {example.label!r})" for example in (first, second)
    )
    return UserError(f"One image has two labels: {first_name} is identical to {second_name}. Remove one of them.")
