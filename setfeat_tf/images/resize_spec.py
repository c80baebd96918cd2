"""Describes how a decoded image becomes a square of pixels."""

from collections.abc import Sequence
from typing import NamedTuple

_JPEG_SIZE_MARGIN = 4


class ResizeSpec(NamedTuple):
    """The resize that both decoders apply. The result is uint8 `[size, size, 3]`.

    Attributes:
        size: The output height and width.
        keep_aspect_ratio: If true, the short side is resized to `size` and the center is cropped. Otherwise the whole
            image is resized to a square.
        interpolation: `bilinear` or `bicubic`; both are antialiased.
    """

    size: int
    keep_aspect_ratio: bool = False
    interpolation: str = "bilinear"


def get_min_jpeg_size(specs: Sequence[ResizeSpec]) -> int:
    """Returns the size below which DCT scaling (1/2, 1/4 or 1/8) must not reduce the short side of a JPEG.

    The margin applies to the first of `specs` only, so that further specs do not change its pixels.
    """
    return max(_JPEG_SIZE_MARGIN * specs[0].size, *(spec.size for spec in specs))
