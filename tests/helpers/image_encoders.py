"""Writes the PNG, TIFF and EXIF variants that Pillow cannot write, directly from their specifications."""

import struct
import zlib

import numpy as np
from PIL import ExifTags, Image

_PNG_COLOR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}  # By channel count.


def create_exif(orientation, byte_order="<", stored_size=None):
    exif = Image.Exif()
    exif.endian = byte_order
    exif[ExifTags.Base.Make] = "Test camera"
    exif[ExifTags.Base.Orientation] = orientation
    if stored_size:
        width, height = stored_size
        exif[ExifTags.IFD.Exif] = {ExifTags.Base.ExifImageWidth: width, ExifTags.Base.ExifImageHeight: height}
    return exif


def encode_png_chunk(chunk_type, payload):
    return struct.pack(">I", len(payload)) + chunk_type + payload + struct.pack(">I", zlib.crc32(chunk_type + payload))


def encode_png_rows(width, height, bit_depth, color_type, rows, extra_chunks=b""):
    """Returns a PNG file. `rows` is an iterable of packed rows, and `extra_chunks` precedes the pixel data."""
    compressor = zlib.compressobj(1)
    compressed_rows = b"".join(compressor.compress(b"\0" + row) for row in rows) + compressor.flush()
    header = encode_png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bit_depth, color_type, 0, 0, 0))
    pixel_data = encode_png_chunk(b"IDAT", compressed_rows)
    return b"\x89PNG\r\n\x1a\n" + header + extra_chunks + pixel_data + encode_png_chunk(b"IEND", b"")


def encode_16_bit_png(samples, significant_bits=None, transparent_color=None):
    """Returns a PNG file of `[height, width]` or `[height, width, channels]` samples."""
    samples = np.atleast_3d(samples).astype(">u2")
    height, width, channel_count = samples.shape
    extra_chunks = b""
    if significant_bits is not None:
        extra_chunks += encode_png_chunk(b"sBIT", bytes([significant_bits] * channel_count))
    if transparent_color is not None:
        extra_chunks += encode_png_chunk(b"tRNS", np.array(transparent_color, ">u2").tobytes())
    rows = (row.tobytes() for row in samples)
    return encode_png_rows(width, height, 16, _PNG_COLOR_TYPES[channel_count], rows, extra_chunks)


def encode_tiff(samples, byte_order="<", is_compressed=False, is_planar=False, **tag_overrides):
    """Returns a TIFF file with one strip for each plane. `tag_overrides` maps tag names to lists of values."""
    samples = np.atleast_3d(samples).astype(samples.dtype.newbyteorder(byte_order))
    height, width, band_count = samples.shape
    strips = [plane.tobytes() for plane in (np.moveaxis(samples, 2, 0) if is_planar else [samples])]
    if is_compressed:
        strips = [zlib.compress(strip) for strip in strips]
    strip_lengths = [len(strip) for strip in strips]
    tags = {
        "ImageWidth": [width],
        "ImageLength": [height],
        "BitsPerSample": [8 * samples.itemsize] * band_count,
        "Compression": [8 if is_compressed else 1],
        "PhotometricInterpretation": [2 if band_count in (3, 4) else 1],
        "StripOffsets": 8 + np.cumsum([0, *strip_lengths[:-1]]),
        "SamplesPerPixel": [band_count],
        "RowsPerStrip": [height],
        "StripByteCounts": strip_lengths,
        "PlanarConfiguration": [2 if is_planar else 1],
        "SampleFormat": [{"u": 1, "i": 2, "f": 3}[samples.dtype.kind]] * band_count,
        **tag_overrides,
    }
    body = b"".join(strips)
    directory = struct.pack(f"{byte_order}H", len(tags))
    for tag, values in sorted((ExifTags.Base[name], list(values)) for name, values in tags.items()):
        field = struct.pack(f"{byte_order}{len(values)}H", *values)
        if len(field) > 4:
            field_offset = 8 + len(body)
            body += field
            field = struct.pack(f"{byte_order}I", field_offset)
        directory += struct.pack(f"{byte_order}HHI", tag, 3, len(values)) + field.ljust(4, b"\0")
    signature = b"II*\0" if byte_order == "<" else b"MM\0*"
    return signature + struct.pack(f"{byte_order}I", 8 + len(body)) + body + directory + bytes(4)
