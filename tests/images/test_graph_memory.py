"""Measures the graph decoder's peak memory on the largest legal images. Run with `-m '' -rP` to print it."""

import concurrent.futures
import itertools
import multiprocessing
import re
import sys
import time
from pathlib import Path

import pytest
import tensorflow as tf
from PIL import Image

from setfeat_tf.images.graph_decoder import decode_images
from setfeat_tf.images.resize_spec import ResizeSpec
from tests.helpers.fixtures import create_image, encode_image
from tests.helpers.image_encoders import create_exif, encode_png_chunk, encode_png_rows

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The peak is read from /proc.")

IMAGE_SIZE = 10_950  # 119.9 megapixels.
MEGAPIXELS = 120
MAX_OVERHEAD_MB = 150  # For the strips, the intermediate image and the allocator.
ROTATION_CHUNK = encode_png_chunk(b"eXIf", create_exif(6).tobytes()[6:])


def encode_blank_png(width, height, bit_depth, color_type, extra_chunks=b""):
    channel_count = {0: 1, 2: 3, 6: 4}[color_type]
    rows = itertools.repeat(b"\x80" * -(-width * channel_count * bit_depth // 8), height)
    return encode_png_rows(width, height, bit_depth, color_type, rows, extra_chunks)


def encode_blank_image(mode, size, image_format, **options):
    image = Image.new(mode, size, (128,) * len(mode))
    image.paste(Image.fromarray(create_image(0, 0, (32, 32))))  # WebP would pack the pixels of a one-color image.
    return encode_image(image, image_format, **options)


# Each case has a function that encodes a batch of files, and the megabytes that the codec needs for one of them.
CASES = {
    "long_pngs": (lambda: [encode_blank_png(1, 1_000_000, 8, 0), encode_blank_png(1_000_000, 1, 8, 0)], 1),
    "1_bit_png": (lambda: [encode_blank_png(IMAGE_SIZE, IMAGE_SIZE, 1, 0)] * 3, MEGAPIXELS),
    "tall_rotated_rgba_png": (lambda: [encode_blank_png(120, 1_000_000, 8, 6, ROTATION_CHUNK)], 4 * MEGAPIXELS),
    "16_bit_rgba_png": (lambda: [encode_blank_png(IMAGE_SIZE, IMAGE_SIZE, 16, 6)] * 2, 8 * MEGAPIXELS),
    "jpeg": (lambda: [encode_blank_image("RGB", (IMAGE_SIZE, IMAGE_SIZE), "JPEG")], 3 * MEGAPIXELS / 64),
    "narrow_jpeg_without_end_marker": (
        lambda: [encode_blank_image("RGB", (65_000, 1_840), "JPEG")[:-2]],
        3 * MEGAPIXELS,
    ),
    "progressive_cmyk_jpeg": (
        lambda: [encode_blank_image("CMYK", (IMAGE_SIZE, IMAGE_SIZE), "JPEG", progressive=True)],
        (8 + 3 / 64) * MEGAPIXELS,
    ),
    "lossless_webp": (
        lambda: [encode_blank_image("RGB", (IMAGE_SIZE, IMAGE_SIZE), "WEBP", lossless=True, method=0, quality=0)],
        8 * MEGAPIXELS,
    ),
}
QUICK_CASES = ("long_pngs", "1_bit_png")


def read_peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def measure_decode(files):
    """Returns the errors, the increase in resident megabytes, and the CPU seconds for one batch."""
    signature = [tf.TensorSpec([None], tf.string)]
    decode_fn = tf.function(lambda encoded: decode_images(encoded, [ResizeSpec(256)]), signature, autograph=False)
    decode_fn([encode_blank_png(8, 8, 8, 0)])
    encoded = tf.constant(files)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the current resident size.
    initial_megabytes = read_peak_megabytes()
    start_time = time.process_time()
    errors = decode_fn(encoded).errors.numpy().tolist()
    return errors, read_peak_megabytes() - initial_megabytes, time.process_time() - start_time


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK_CASES else pytest.mark.slow) for name in CASES]
)
def test_batch_holds_one_decoded_image_at_a_time(name, monkeypatch):
    monkeypatch.setenv("TF_ONEDNN_USE_SYSTEM_ALLOCATOR", "1")  # oneDNN's own allocator never releases memory.
    encode_files, codec_megabytes = CASES[name]
    files = encode_files()
    # TensorFlow's allocator can reuse memory that earlier tests freed, which would hide the peak in this process.
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        errors, added_megabytes, cpu_seconds = executor.submit(measure_decode, files).result()
    print(f"{name}: {added_megabytes:.0f} MB, {cpu_seconds / len(files):.1f} CPU seconds per image")
    assert errors == [b""] * len(files)
    assert added_megabytes < codec_megabytes + MAX_OVERHEAD_MB
