"""Reads the EXIF orientation of a Pillow image."""

import math

from PIL import ExifTags, Image, ImageFile

_TRANSPOSE_METHODS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)


def get_pending_transpose(image: Image.Image) -> Image.Transpose | None:
    """Returns the transposition that makes the loaded `image` upright, or `None` if it is upright.

    As in a browser, XMP and corrupt EXIF data are ignored. Pillow transposes a TIFF or HEIC file while loading it.
    """
    if "exif" not in image.info:
        return None
    exif = Image.Exif()
    try:
        exif.load(image.info["exif"])
        orientation = exif.get(ExifTags.Base.Orientation, 1)
        if orientation in _AXIS_SWAPPING_ORIENTATIONS and _has_swapped_axes(image, exif):
            return None
        return _TRANSPOSE_METHODS.get(orientation)
    except Exception:  # Pillow raises many exception types for corrupt EXIF data.
        return None


def _has_swapped_axes(image: Image.Image, exif: Image.Exif) -> bool:
    """Returns whether the caller has transposed `image`, which leaves the orientation tag unchanged."""
    if isinstance(image, ImageFile.ImageFile):
        return False
    camera_tags = exif.get_ifd(ExifTags.IFD.Exif)
    stored_width = camera_tags.get(ExifTags.Base.ExifImageWidth)
    stored_height = camera_tags.get(ExifTags.Base.ExifImageHeight)
    if not stored_width or not stored_height:
        return image.height > image.width  # Cameras store images in landscape format.
    if stored_width == stored_height:
        return False
    return math.isclose(image.width / image.height, stored_height / stored_width, rel_tol=0.02)
