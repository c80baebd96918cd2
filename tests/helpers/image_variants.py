"""One image in the encodings that cameras, scanners and editors produce."""

import itertools
from typing import NamedTuple

import numpy as np
import pillow_heif
from PIL import Image

from tests.helpers.fixtures import create_image, encode_image
from tests.helpers.image_encoders import create_exif, encode_16_bit_png, encode_png_rows

pillow_heif.register_heif_opener()


class ImageVariant(NamedTuple):
    data: bytes
    expected_pixels: np.ndarray


RGB = create_image(1, 0, (60, 40))
GRAY = RGB[..., 0]
ALPHA = np.tile(np.linspace(0, 255, 60).astype(np.uint8), (40, 1))
# Maps upright pixels to the pixels that a file stores under each EXIF orientation.
STORAGE_TRANSFORMS = {
    1: lambda pixels: pixels,
    2: lambda pixels: pixels[:, ::-1],
    3: lambda pixels: pixels[::-1, ::-1],
    4: lambda pixels: pixels[::-1],
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: np.rot90(pixels),
    7: lambda pixels: pixels[::-1, ::-1].swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}
PANORAMA_TRAILER = bytes(64) + b"\xff\x63" + bytes(200) + b"SEFT"


def convert_gray_to_rgb(gray):
    return np.repeat(gray[..., None], 3, 2)


def composite_on_white(rgb):
    return np.round(255 - (255 - rgb) * (ALPHA[..., None] / 255))


def create_oriented_variant(orientation, image_format, pixels=RGB, byte_order="<", **options):
    stored_pixels = np.ascontiguousarray(STORAGE_TRANSFORMS[orientation](pixels))
    exif = create_exif(orientation, byte_order).tobytes()
    return ImageVariant(encode_image(stored_pixels, image_format, exif=exif, **options), pixels)


def insert_before_exif(jpeg, inserted_bytes):
    exif_offset = jpeg.index(b"\xff\xe1")
    return jpeg[:exif_offset] + inserted_bytes + jpeg[exif_offset:]


_JPEG = encode_image(RGB, "JPEG", quality=95)
_ROTATED_JPEG = create_oriented_variant(6, "JPEG", quality=95).data
_GRAY_AS_RGB = convert_gray_to_rgb(GRAY)
_PALETTE_IMAGE = Image.fromarray(RGB).quantize(200)
_PALETTE_PIXELS = np.asarray(_PALETTE_IMAGE.convert("RGB"))
_FOUR_COLOR_IMAGE = Image.fromarray(RGB).quantize(4)

_SERVED_VARIANTS = {
    "jpeg": (_JPEG, RGB),
    "progressive_jpeg": (encode_image(RGB, "JPEG", quality=95, progressive=True), RGB),
    "gray_jpeg": (encode_image(GRAY, "JPEG", quality=95), _GRAY_AS_RGB),
    "cmyk_jpeg": (encode_image(Image.fromarray(RGB).convert("CMYK"), "JPEG", quality=95), RGB),
    "large_jpeg": create_oriented_variant(6, "JPEG", create_image(1, 0, (2001, 1503)), ">", quality=90),
    **{f"jpeg_orientation_{value}": create_oriented_variant(value, "JPEG", quality=95) for value in range(2, 9)},
    "jpeg_with_corrupt_exif": (encode_image(RGB, "JPEG", quality=95, exif=b"Exif\0\0MM\0*\xff\xff\xff\xff"), RGB),
    "jpeg_with_stray_bytes": (insert_before_exif(_ROTATED_JPEG, b"\0\0"), RGB),
    "jpeg_with_long_padding": (insert_before_exif(_ROTATED_JPEG, b"\x17\xff\0" * 200 + b"\xff" * 300), RGB),
    "jpeg_without_end_marker": (_ROTATED_JPEG[:-2], RGB),
    "jpeg_with_trailer_for_end_marker": (_JPEG[:-2] + PANORAMA_TRAILER, RGB),
    "png": (encode_image(RGB), RGB),
    "rotated_png": create_oriented_variant(8, "PNG"),
    "png_with_large_profile": (encode_image(RGB, icc_profile=bytes(1_500_000)), RGB),
    "1_bit_png": (encode_image(Image.fromarray(GRAY > 128)), convert_gray_to_rgb((GRAY > 128) * 255)),
    "palette_png": (encode_image(_PALETTE_IMAGE), _PALETTE_PIXELS),
    "four_color_png": (encode_image(_FOUR_COLOR_IMAGE), np.asarray(_FOUR_COLOR_IMAGE.convert("RGB"))),
    "transparent_palette_png": (
        encode_image(_PALETTE_IMAGE, transparency=3),
        np.where(np.asarray(_PALETTE_IMAGE)[..., None] == 3, 255, _PALETTE_PIXELS),
    ),
    "16_bit_gray_png": (encode_16_bit_png(GRAY.astype(np.uint16) * 257), _GRAY_AS_RGB),
    "16_bit_rgb_png": (encode_16_bit_png(RGB.astype(np.uint16) * 257), RGB),
    "12_bit_gray_png": (encode_16_bit_png(GRAY.astype(np.uint16) << 4), _GRAY_AS_RGB),
    "10_bit_rgb_png": (encode_16_bit_png(RGB.astype(np.uint16) << 2, significant_bits=10), RGB),
    "rgba_png": (encode_image(np.dstack([RGB, ALPHA])), composite_on_white(RGB)),
    "gray_alpha_png": (encode_image(np.dstack([GRAY, ALPHA])), composite_on_white(_GRAY_AS_RGB)),
    "lossy_webp": (encode_image(RGB, "WEBP", quality=98), RGB),
    "rotated_webp": create_oriented_variant(6, "WEBP", lossless=True),
    "rgba_webp": (encode_image(np.dstack([RGB, ALPHA]), "WEBP", lossless=True), composite_on_white(RGB)),
}
_PILLOW_ONLY_VARIANTS = {
    "bmp": (encode_image(RGB, "BMP"), RGB),
    "palette_bmp": (encode_image(_PALETTE_IMAGE, "BMP"), _PALETTE_PIXELS),
    "animated_gif": (
        encode_image(_PALETTE_IMAGE, "GIF", save_all=True, append_images=[_PALETTE_IMAGE.rotate(180)]),
        _PALETTE_PIXELS,
    ),
    "tiff": (encode_image(RGB, "TIFF", compression="tiff_lzw"), RGB),
    "rotated_tiff": create_oriented_variant(6, "TIFF"),
    "16_bit_tiff": (encode_image(GRAY.astype(np.uint16) * 257, "TIFF"), _GRAY_AS_RGB),
    "lossy_avif": (encode_image(RGB, "AVIF", quality=95), RGB),
    "rotated_lossy_avif": create_oriented_variant(6, "AVIF", quality=95),
    "lossy_heic": (encode_image(RGB, "HEIF", quality=95), RGB),
    "rotated_lossy_heic": create_oriented_variant(6, "HEIF", quality=95),
}

# The variants that both decoders support, and those that the Pillow decoder supports.
SERVED = {name: ImageVariant(*variant) for name, variant in _SERVED_VARIANTS.items()}
ALL = SERVED | {name: ImageVariant(*variant) for name, variant in _PILLOW_ONLY_VARIANTS.items()}
TOO_LARGE = encode_png_rows(20_000, 20_000, 1, 0, itertools.repeat(bytes(2500), 20_000))
