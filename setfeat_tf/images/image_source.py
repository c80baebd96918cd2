"""Defines the inputs of the Pillow decoder, and the error for one that cannot be read."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from setfeat_tf.errors import UserError


class ImageCrop(NamedTuple):
    """The region `box`, as (left, top, right, bottom) in stored pixels, of the image file at `path`."""

    path: str
    box: tuple[float, float, float, float]


class ImageReadError(UserError):
    """One image, or one directory of images, cannot be read.

    Args:
        path: The file or directory, or `None` for an image in memory.
        cause: A clause that gives the reason, such as "the file is empty".
    """

    def __init__(self, path: str | None, cause: str) -> None:
        super().__init__(f"Cannot read {path or 'an image'}: {cause}.")
        self.path = path
        self.cause = cause

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.cause)


# An `ImageReadError` represents an input that failed before decoding. The decoder reports it at the same index.
ImageSource = str | Path | bytes | np.ndarray | Image.Image | ImageCrop | ImageReadError


def get_source_path(source: ImageSource) -> str | None:
    """Returns the path that `source` refers to, or `None` for an image in memory."""
    if isinstance(source, ImageCrop | ImageReadError):
        return source.path
    return str(source) if isinstance(source, str | Path) else None


def describe_exception(error: Exception) -> str:
    """Returns the message of `error` as the `cause` of an `ImageReadError`."""
    message = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(message.split()).removesuffix(".")
