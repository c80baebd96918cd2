"""Restores the end marker of a JPEG that contains all of its pixels, as some phones write panoramas.

libjpeg fills a truncated scan with gray once it finds an end marker, so appending one would accept any truncated file.
Both decoders therefore decode the scan with and without `PROBE_DATA` before the marker. The pixels are equal only if
libjpeg never reads past the scan, that is, if the scan is complete.
"""

import io
import re

from PIL import JpegImagePlugin

END_MARKER = b"\xff\xd9"
# Arbitrary entropy-coded data, long enough to pass the invisible blocks at the image's edge. It contains no 0xFF.
_FILLER = bytes(range(255)) * 4
# Data for the current restart interval and for the next one, whichever of the 8 restart markers starts it.
PROBE_DATA = _FILLER + b"".join(bytes([0xFF, 0xD0 + index]) + _FILLER for index in range(8))
# Zero bytes are valid entropy-coded data, so the padding of a preallocated file would complete a truncated scan.
MAX_TRAILING_ZEROS = 8

_SCAN_TERMINATOR = re.compile(rb"\xff(?![\x00\xd0-\xd7])|\Z")


def restore_end_marker(data: bytes, min_size: int) -> bytes | None:
    """Returns the JPEG `data` with its trailer replaced by an end marker, or `None` if its scan is incomplete.

    Only a single-scan JPEG is repaired, because the number of scans is not stored in the header. The
    pixels are compared at the DCT scale that `min_size` selects.
    """
    stream = io.BytesIO(data)
    image = JpegImagePlugin.JpegImageFile(stream)
    scan_offset = stream.tell()
    scan_header = b"\xff\xda\0" + bytes([6 + 2 * image.layers, image.layers])
    if image.info.get("progressive") or not data.startswith(scan_header, scan_offset - 8 - 2 * image.layers):
        return None
    terminator = _SCAN_TERMINATOR.search(data, scan_offset)
    assert terminator is not None
    data = data[: terminator.start()]
    data = data[: len(data.rstrip(b"\0")) + MAX_TRAILING_ZEROS]
    probe_pixels = _decode_pixels(data + PROBE_DATA + END_MARKER, min_size)
    return data + END_MARKER if _decode_pixels(data + END_MARKER, min_size) == probe_pixels else None


def _decode_pixels(data: bytes, min_size: int) -> bytes:
    image = JpegImagePlugin.JpegImageFile(io.BytesIO(data))
    image.draft(None, (min_size, min_size))
    return image.tobytes()
