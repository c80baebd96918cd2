"""Reduces 16-bit samples to 8 bits without losing the contrast of 8-, 10-, 12- or 14-bit data."""

import struct
import sys
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile, PngImagePlugin, TiffImagePlugin

BIT_DEPTHS = (8, 10, 12, 14, 16)

# Pillow keeps only the high byte of a 16-bit color sample. Unpacking in the opposite byte order gives the low byte.
_OPPOSITE_BYTE_ORDERS = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_LOW_BYTE_RAW_MODES = {
    f"{bands};16{byte_order}": f"{bands};16{opposite_order}"
    for bands in ("RGB", "RGBA", "RGBX", "R", "G", "B", "A")
    for byte_order, opposite_order in _OPPOSITE_BYTE_ORDERS.items()
}
_GRAY_ALPHA_RAW_MODE = "LA;16B"


def infer_bit_depth(max_sample: int, declared_depth: int | None = None) -> int:
    """Returns the number of significant bits in the 16-bit samples of one image.

    Args:
        max_sample: The largest color sample.
        declared_depth: The depth in the file's tags. Samples that exceed it have been scaled to 16 bits.

    Example:
        >>> infer_bit_depth(4000), infer_bit_depth(900), infer_bit_depth(900, declared_depth=12)
        (12, 10, 12)
    """
    candidates = BIT_DEPTHS if declared_depth is None else (min(max(declared_depth, 8), 16), 16)
    return next(depth for depth in candidates if max_sample < 2**depth)


def reduce_samples(samples: np.ndarray, declared_depth: int | None = None) -> np.ndarray:
    """Converts uint16 `[height, width, channels]` to uint8. With 2 or 4 channels, the last is alpha."""
    color_count = 1 if samples.shape[2] < 3 else 3
    depth = infer_bit_depth(int(samples[..., :color_count].max()), declared_depth)
    shifts = np.full(samples.shape[2], depth - 8, np.uint16)
    if samples[..., color_count:].max(initial=0) >= 2**depth:
        shifts[color_count:] = 8
    return (samples >> shifts).astype(np.uint8)


def load_as_8_bit(image: Image.Image) -> Image.Image:
    """Decodes `image` and returns it with 8-bit samples; an 8-bit image is returned itself.

    Raises:
        ValueError: If the samples are negative, floating-point or 32-bit.
    """
    if image.mode.startswith(("I", "F")):
        return _load_grayscale(image)
    if isinstance(image, PngImagePlugin.PngImageFile | TiffImagePlugin.TiffImageFile) and image.tile:
        raw_mode = _get_raw_mode(image.tile[0])
        if raw_mode in _LOW_BYTE_RAW_MODES or raw_mode == _GRAY_ALPHA_RAW_MODE:
            return _load_color(image)
    image.load()
    return image


def _load_grayscale(image: Image.Image) -> Image.Image:
    tags = getattr(image, "tag_v2", {})
    if image.mode in ("I", "F") and tags.get(ExifTags.Base.BitsPerSample) != (16,):
        sample_type = "integer" if image.mode == "I" else "floating-point"
        raise ValueError(f"32-bit {sample_type} samples have no defined range; save the image with 8 or 16 bits")
    declared_depth = _read_declared_depth(image)
    samples = np.asarray(image)
    if samples.min() < 0:
        raise ValueError("negative signed 16-bit samples have no defined range; save the image with unsigned samples")
    pixels = reduce_samples(samples[..., None], declared_depth)[..., 0]
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # WhiteIsZero, which Pillow applies to 8 bits only.
        pixels = 255 - pixels
    if "transparency" in image.info:
        pixels[samples == image.info["transparency"]] = 255
    return Image.fromarray(pixels)


def _load_color(image: ImageFile.ImageFile) -> Image.Image:
    declared_depth = _read_declared_depth(image)
    has_low_bytes = not _is_compressed_planar_tiff(image)
    low_bytes = _decode_low_bytes(image) if has_low_bytes else 0
    samples = np.asarray(image).astype(np.uint16)
    samples <<= 8
    samples |= low_bytes
    if not has_low_bytes and infer_bit_depth(int(samples[..., :3].max()), declared_depth) < 16:
        raise ValueError("compressed planar TIFF with under 16 significant bits is not supported; save it interleaved")
    pixels = reduce_samples(samples, declared_depth)
    if "transparency" in image.info:
        pixels[np.all(samples == image.info["transparency"], axis=2)] = 255
    return Image.fromarray(pixels)


def _is_compressed_planar_tiff(image: ImageFile.ImageFile) -> bool:
    """Returns whether Pillow's libtiff decoder ignores the raw mode of `image`."""
    is_planar = getattr(image, "tag_v2", {}).get(ExifTags.Base.PlanarConfiguration) == 2
    return is_planar and image.tile[0].codec_name == "libtiff"


def _get_raw_mode(tile: ImageFile._Tile) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def _decode_low_bytes(image: ImageFile.ImageFile) -> np.ndarray:
    """Decodes the current frame of the unloaded `image` again, and returns the low byte of each sample."""
    assert image.fp is not None
    is_gray_alpha = _get_raw_mode(image.tile[0]) == _GRAY_ALPHA_RAW_MODE
    with Image.open(image.fp, formats=[str(image.format)]) as reopened:
        reopened.seek(image.tell())
        for index, tile in enumerate(reopened.tile):
            raw_mode = "RGBA" if is_gray_alpha else _LOW_BYTE_RAW_MODES[_get_raw_mode(tile)]
            arguments = (raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode
            reopened.tile[index] = tile._replace(args=arguments)
        decoded_bytes = np.asarray(reopened)
    # A gray-alpha pixel is 4 bytes (gray high, gray low, alpha high, alpha low), and Pillow loads it as RGBA.
    return decoded_bytes[..., [1, 1, 1, 3]] if is_gray_alpha else decoded_bytes


def _read_declared_depth(image: Image.Image) -> int | None:
    if isinstance(image, PngImagePlugin.PngImageFile) and image.fp is not None:
        position = image.fp.tell()  # Pillow reads the next frame of an animation from the current position.
        significant_bits = _read_png_significant_bits(image.fp)
        image.fp.seek(position)
        return significant_bits
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        if image.tag_v2.get(ExifTags.Base.BitsPerSample) == (12,):
            return 12
        for tag in (ExifTags.Base.MaxSampleValue, ExifTags.Base.SMaxSampleValue):
            if tag in image.tag_v2:
                return infer_bit_depth(int(min(np.max(image.tag_v2[tag]), 2**16 - 1)))
    return None


def _read_png_significant_bits(file: IO[bytes]) -> int | None:
    """Returns the first channel's entry in the `sBIT` chunk, which Pillow does not parse."""
    offset = 8
    while True:
        file.seek(offset)
        length, chunk_type, first_byte = struct.unpack(">I4sB", file.read(9).ljust(9, b"\0"))
        if chunk_type == b"sBIT":
            return first_byte or None
        if chunk_type in (b"IDAT", bytes(4)):
            return None
        offset += 12 + length
