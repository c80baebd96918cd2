"""The errors that a user can correct.

Messages are one line. They name settings in backticks, as in `batch_size` or `metric=top_m`; commands print those
as flags.
"""

import itertools
from collections.abc import Collection
from typing import Any


class UserError(ValueError):
    """Invalid input or settings. Commands print the message and exit with status 2."""


class CorruptFileError(UserError):
    """A stored file is truncated, altered, or of another format."""


class UnreadableImagesError(UserError):
    """One or more images cannot be decoded.

    Args:
        failures: One line for each image, with its name and the cause.
    """

    def __init__(self, failures: list[str]) -> None:
        count = len(failures)
        super().__init__(failures[0] if count == 1 else f"{count:,} images are unreadable; the first: {failures[0]}")
        self.failures = failures

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.failures,)


def format_truncated_list(items: Collection[object], max_items: int = 5) -> str:
    """Returns the first `max_items` of `items` and the count of the rest, for a one-line message."""
    suffix = f" and {len(items) - max_items:,} more" if len(items) > max_items else ""
    return ", ".join(map(str, itertools.islice(items, max_items))) + suffix
