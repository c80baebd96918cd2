"""Converts anything that a Python caller passes as images to a flat sequence of image sources."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from setfeat_tf.errors import UserError
from setfeat_tf.images import discovery
from setfeat_tf.images.decoder import copy_pillow_image
from setfeat_tf.images.image_source import ImageCrop, ImageReadError, ImageSource, describe_exception

# One image, a directory of images, or any nesting of iterables of those.
Images = str | os.PathLike | bytes | IO[bytes] | np.ndarray | Image.Image | Iterable[Any]


def iterate_images(images: Images) -> Iterator[ImageSource]:
    """Yields one source for each image in `images`, lazily and in order.

    An array, Pillow image or file object is copied before the next item is requested, so the caller may reuse or
    close it.

    Args:
        images: A file path, a directory (searched recursively), encoded bytes, a binary file object, a Pillow image,
            an array or tensor of pixels (`[height, width]`, `[height, width, channels]` or a batch of the latter), a
            string tensor of paths or encoded images, or an iterable of any of these.

    Yields:
        Sources for `decoder.load_images`. An input that is already known to be unreadable, such as a directory that
        is empty or cannot be listed, yields an `ImageReadError`, and iteration continues.

    Raises:
        UserError: If an item has none of the supported types.

    Example:
        >>> [source.shape for source in iterate_images(np.zeros((2, 8, 8, 3), np.uint8))]
        [(8, 8, 3), (8, 8, 3)]
    """
    if isinstance(images, ImageCrop | ImageReadError):
        yield images
    elif isinstance(images, str | os.PathLike):
        yield from _iterate_path(os.fsdecode(images))
    elif isinstance(images, bytes | bytearray | memoryview):
        yield bytes(images)
    elif isinstance(images, Image.Image):
        yield copy_pillow_image(images)
    elif hasattr(images, "__array__"):
        yield from _iterate_array(images)
    elif hasattr(images, "read"):
        yield _read_file_object(images)
    elif isinstance(images, Iterable) and not isinstance(images, Mapping):
        items: Iterable[Any] = images
        for item in items:
            yield from iterate_images(item)
    else:
        raise UserError(
            "An image must be a path, encoded bytes, a binary file object, a Pillow image or a uint8 array. "
            f"Received: type={type(images).__name__}"
        )


def _iterate_path(path: str) -> Iterator[ImageSource]:
    # Unlike `Path`, these functions keep the path's spelling, and accept a file named `~name` or an invalid path.
    path = os.path.expanduser(path)  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        yield from discovery.find_images(Path(path)) or [ImageReadError(path, "the directory contains no images")]
    else:
        yield path


def _iterate_array(tensor: Any) -> Iterator[ImageSource]:
    array = np.asarray(tensor)
    is_string_tensor = array.dtype.kind == "S" or getattr(getattr(tensor, "dtype", None), "name", None) == "string"
    if is_string_tensor or array.dtype.kind in "OUT":
        for item in array.ravel().tolist():
            # Every supported format has a zero byte in its header, and no path has one.
            is_path = is_string_tensor and isinstance(item, bytes) and item != b"" and b"\0" not in item
            yield from iterate_images(os.fsdecode(item) if is_path else item)
    elif array.ndim == 4:
        yield from map(np.array, array)
    elif array.shape != (0,):
        yield np.array(array)


def _read_file_object(file: Any) -> bytes | ImageReadError:
    try:
        # As in Pillow, the image starts at offset 0, even in a buffer that was just written.
        if hasattr(file, "seekable") and file.seekable():
            file.seek(0)
        if isinstance(file.read(0), str):
            return ImageReadError(None, "the file object is in text mode; open it with mode 'rb'")
        return bytes(file.read())
    except (OSError, ValueError) as error:
        return ImageReadError(None, describe_exception(error))
