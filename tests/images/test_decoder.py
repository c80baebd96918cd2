import io
import pickle

import numpy as np
import pytest
from PIL import Image, ImageOps

from setfeat_tf.images import decoder
from setfeat_tf.images.decoder import load_image, load_image_views, load_images
from setfeat_tf.images.image_source import ImageCrop, ImageReadError
from setfeat_tf.images.resize_spec import ResizeSpec
from tests.helpers import image_variants
from tests.helpers.fixtures import create_image, encode_image, write_file
from tests.helpers.image_encoders import create_exif, encode_png_rows, encode_tiff
from tests.helpers.image_variants import RGB

SPEC = ResizeSpec(32)
NOISE = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
SAMPLES = np.arange(16, dtype=np.uint16).reshape(4, 4)


def resize_with_pillow(pixels):
    image = Image.fromarray(pixels.astype(np.uint8))
    return np.asarray(image.resize((SPEC.size, SPEC.size), Image.Resampling.BILINEAR))


@pytest.mark.parametrize("name", image_variants.ALL)
def test_variant_decodes_to_expected_pixels_despite_wrong_suffix(tmp_path, name):
    variant = image_variants.ALL[name]
    actual = load_image(write_file(tmp_path / "image.JPEG", variant.data), SPEC)
    mean_error = np.abs(actual.astype(int) - resize_with_pillow(variant.expected_pixels)).mean()
    is_lossy = "jpeg" in name or "lossy" in name
    assert mean_error < (2.5 if is_lossy else 0.1)


INVALID_FILES = {
    "empty": (b"", "the file is empty"),
    "html": (b"<html>Not found</html>", "not a JPEG, PNG, WebP, HEIC"),
    "truncated_jpeg": (encode_image(NOISE, "JPEG")[:-900], "truncated"),
    "truncated_jpeg_header": (encode_image(NOISE, "JPEG")[:30], "Truncated|JPEG header is corrupt"),
    "12_bit_jpeg": (encode_image(NOISE, "JPEG").replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c"), "12-bit"),
    "truncated_png": (encode_image(NOISE)[:-900], "truncated"),
    "truncated_heic": (image_variants.ALL["lossy_heic"].data[:100], "HEIF header is corrupt"),
    "truncated_tiff": (encode_tiff(SAMPLES)[:20], "TIFF directory is truncated"),
    "400_megapixels": (image_variants.TOO_LARGE, "exceeds the limit of 120,000,000 pixels"),
    "144_megapixels": (encode_png_rows(12_000, 12_000, 1, 0, []), "exceeds the limit of 120,000,000 pixels"),
    "long_side": (encode_png_rows(1, 1_000_001, 1, 0, []), "1,000,000 in height or width"),
    "float_tiff": (encode_tiff(SAMPLES.astype(np.float32)), "32-bit floating-point samples"),
    "float64_tiff": (encode_tiff(SAMPLES.astype(np.float64)), "64-bit floating-point samples"),
    "int32_tiff": (encode_tiff(SAMPLES.astype(np.int32)), "32-bit integer samples"),
    "negative_tiff": (encode_tiff(SAMPLES.astype(np.int16) - 1), "negative signed 16-bit samples"),
    "13_band_tiff": (encode_tiff(np.dstack([SAMPLES] * 13), ExtraSamples=[0] * 12), "13 bands of 16-bit unsigned"),
    "3_band_gray_tiff": (
        encode_tiff(np.dstack([SAMPLES] * 3), PhotometricInterpretation=[1], ExtraSamples=[0, 0]),
        "3 bands of 16-bit unsigned integer samples, photometric interpretation 1",
    ),
    "dng": (encode_tiff(RGB, DNGVersion=[1]), "camera RAW"),
    "nef": (encode_tiff(RGB, NewSubfileType=[1], SubIFDs=[8]), "camera RAW"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_error_names_path_and_cause(tmp_path, name):
    data, cause = INVALID_FILES[name]
    with pytest.raises(ImageReadError, match=f"invalid.jpg: .*({cause})"):
        load_image(write_file(tmp_path / "invalid.jpg", data), SPEC)


def test_avif_limit_error_starts_where_pillow_fails(monkeypatch):
    data = image_variants.ALL["lossy_avif"].data
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2 * 60 * 40)
    assert load_image(data, SPEC).shape == (32, 32, 3)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2 * 60 * 40 - 2)
    with pytest.raises(RuntimeError, match="Failed to decode"):
        Image.open(io.BytesIO(data)).load()
    with pytest.raises(ImageReadError, match="limit of 2,399 pixels for AVIF"):
        load_image(data, SPEC)


def test_file_larger_than_preload_limit_is_read(tmp_path):
    pixels = create_image(1, 0, (700, 700))
    path = write_file(tmp_path / "image.tif", encode_image(pixels, "TIFF"))
    np.testing.assert_array_equal(load_image(path, SPEC), resize_with_pillow(pixels))


def test_camera_raw_path_is_rejected(tmp_path):
    with pytest.raises(ImageReadError, match="camera RAW"):
        load_image(write_file(tmp_path / "photo.NEF", encode_tiff(RGB)), SPEC)


@pytest.mark.parametrize(
    ("array", "cause"),
    [(RGB / 255, "dtype=float64"), (RGB.transpose(2, 0, 1), r"shape=\(3, 40, 60\)"), (RGB[:0], r"shape=\(0, 60, 3\)")],
    ids=["float", "channels_first", "empty"],
)
def test_invalid_array_error_names_cause(array, cause):
    with pytest.raises(ImageReadError, match=cause):
        load_image(array, SPEC)


def test_read_error_can_be_pickled():
    error = pickle.loads(pickle.dumps(ImageReadError("a.png", "the file is empty")))
    assert (error.path, error.cause) == ("a.png", "the file is empty")
    assert str(error) == "Cannot read a.png: the file is empty."


@pytest.mark.parametrize("options", [{}, {"restart_marker_blocks": 1}, {"progressive": True}], ids=str)
@pytest.mark.parametrize("trailer", [b"", image_variants.PANORAMA_TRAILER], ids=len)
def test_end_marker_repair_never_accepts_missing_pixels(options, trailer):
    data = encode_image(NOISE[:24, :40], "JPEG", quality=30, **options)
    scan_offset = data.index(b"\xff\xda")
    # The last 16 bytes hold the high frequencies of the last blocks, and zeros in the trailer may stand in for them.
    truncated_files = [data[:length] + trailer for length in range(scan_offset, len(data) - 16)]
    results = load_images(truncated_files, SPEC)
    assert [index for index, result in enumerate(results) if not isinstance(result, ImageReadError)] == []


@pytest.mark.parametrize("options", [{}, {"restart_marker_blocks": 1}, {"optimize": True}], ids=str)
@pytest.mark.parametrize("trailer", [b"", image_variants.PANORAMA_TRAILER], ids=len)
def test_jpeg_without_end_marker_equals_intact_file(options, trailer):
    data = encode_image(NOISE, "JPEG", **options)
    np.testing.assert_array_equal(load_image(data[:-2] + trailer, SPEC), load_image(data, SPEC))


PILLOW_OPERATIONS = {
    "opened": lambda image: image,
    "converted": lambda image: image.convert("RGB"),
    "exif_transposed": ImageOps.exif_transpose,
    "transposed": lambda image: image.transpose(Image.Transpose.ROTATE_270),
    "rotated": lambda image: image.rotate(-90, expand=True),
}


@pytest.mark.parametrize("operation", PILLOW_OPERATIONS)
@pytest.mark.parametrize(("stored_size", "has_size_tags"), [((60, 40), False), ((60, 40), True), ((40, 60), True)])
def test_pillow_image_is_rotated_once(operation, stored_size, has_size_tags):
    stored_pixels = create_image(1, 0, stored_size)
    exif = create_exif(6, stored_size=stored_size if has_size_tags else None)
    image = PILLOW_OPERATIONS[operation](Image.open(io.BytesIO(encode_image(stored_pixels, exif=exif))))
    expected = resize_with_pillow(np.rot90(stored_pixels, -1))
    np.testing.assert_array_equal(load_image(decoder.copy_pillow_image(image), SPEC), expected)
    np.testing.assert_array_equal(load_image(image, SPEC), expected)


def test_crop_uses_stored_coordinates(tmp_path):
    path = write_file(tmp_path / "image.png", encode_image(RGB, exif=create_exif(6)))
    actual = load_image(ImageCrop(str(path), (10, 5, 50, 25)), SPEC)
    np.testing.assert_array_equal(actual, resize_with_pillow(RGB[5:25, 10:50]))


def test_keep_aspect_ratio_crops_center():
    actual = load_image(RGB, ResizeSpec(40, keep_aspect_ratio=True, interpolation="bicubic"))
    np.testing.assert_array_equal(actual, RGB[:, 10:50])


def test_first_view_equals_single_spec_result():
    data = image_variants.SERVED["large_jpeg"].data
    ((first_view, second_view),) = load_image_views([data], [SPEC, ResizeSpec(100)])
    np.testing.assert_array_equal(first_view, load_image(data, SPEC))
    assert second_view.shape == (100, 100, 3)


def test_map_decoded_images_passes_full_resolution_rgb():
    sources = [image_variants.SERVED[name].data for name in ("large_jpeg", "gray_jpeg")]
    *results, error = decoder.map_decoded_images(lambda image: (image.mode, image.size), [*sources, b""])
    assert results == [("RGB", (2001, 1503)), ("RGB", (60, 40))]
    assert error.cause == "the file is empty"
