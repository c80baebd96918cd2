"""The disk cache of decoded images."""

import errno
import os
import zlib

import filelock
import numpy as np
import pytest

from setfeat_tf.data import cache
from setfeat_tf.data.sources import load_labeled_images
from setfeat_tf.errors import UnreadableImagesError, UserError
from setfeat_tf.images.resize_spec import ResizeSpec
from tests.helpers.fixtures import create_image, encode_image, write_classes, write_file

ENTRY_BYTES = 2 * 20 * 20 * 3 + 4


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("SETFEAT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def data_directory(tmp_path):
    return write_classes(tmp_path / "data", [0], 2)


def load_pixels(directory, size=20):
    return cache.load_pixels(load_labeled_images(directory), ResizeSpec(size))


def test_entry_is_reused_and_data_directory_is_unchanged(data_directory, monkeypatch):
    data_paths = set(data_directory.rglob("*"))
    load_pixels(data_directory)
    monkeypatch.delattr(cache.decoder, "load_images")
    pixels = load_pixels(data_directory)
    np.testing.assert_array_equal(pixels, [create_image(0, 0), create_image(0, 1)])
    assert cache.get_checksum(pixels) == f"{zlib.crc32(pixels.tobytes()):08x}"
    assert set(data_directory.rglob("*")) == data_paths


def test_changed_file_replaces_entry(data_directory, cache_directory):
    load_pixels(data_directory)
    write_file(data_directory / "class000" / "1.png", encode_image(create_image(9, 9)))
    np.testing.assert_array_equal(load_pixels(data_directory)[1], create_image(9, 9))
    assert len(list(cache_directory.glob("*.pixels"))) == 1


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: data[:100],
        lambda data: b"",
        lambda data: bytes(len(data)),
        lambda data: data[:500] + bytes([data[500] ^ 1]) + data[501:],
    ],
    ids=["truncated", "empty", "zeroed", "bit_flip"],
)
def test_corrupt_entry_is_decoded_again(data_directory, cache_directory, corrupt):
    expected = np.array(load_pixels(data_directory))
    (path,) = cache_directory.glob("*.pixels")
    path.write_bytes(corrupt(path.read_bytes()))
    np.testing.assert_array_equal(load_pixels(data_directory), expected)


def test_least_recently_used_entry_is_evicted_and_foreign_files_are_kept(tmp_path, cache_directory, monkeypatch):
    monkeypatch.setenv("SETFEAT_CACHE_GB", str(2.5 * ENTRY_BYTES / 1e9))
    foreign_path = write_file(cache_directory / "notes.pixels", bytes(10 * ENTRY_BYTES))
    first, second, third = (write_classes(tmp_path / str(index), [index], 2) for index in range(3))
    load_pixels(first)
    evicted = load_pixels(second)
    reused = load_pixels(first)
    added = load_pixels(third)
    assert set(cache_directory.glob("*.pixels")) == {foreign_path, reused.filename, added.filename}
    np.testing.assert_array_equal(evicted[0], create_image(1, 0))
    assert cache.get_checksum(evicted) == f"{zlib.crc32(evicted.tobytes()):08x}"


def test_entry_over_budget_is_rejected_before_decoding(data_directory, monkeypatch):
    monkeypatch.setenv("SETFEAT_CACHE_GB", "0.000001")
    monkeypatch.delattr(cache.decoder, "load_images")
    assert cache.get_disk_budget() == 1000
    with pytest.raises(UserError, match="Increase SETFEAT_CACHE_GB"):
        load_pixels(data_directory)


@pytest.mark.parametrize("limit", ["lots", "0", "-1", "nan"])
def test_invalid_limit_is_rejected(limit, monkeypatch):
    monkeypatch.setenv("SETFEAT_CACHE_GB", limit)
    with pytest.raises(UserError, match="SETFEAT_CACHE_GB must be a positive number"):
        cache.get_disk_budget()


def test_read_only_cache_serves_only_existing_entries(data_directory, monkeypatch):
    def raise_read_only_error(*args, **kwargs):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    expected = np.array(load_pixels(data_directory))
    # File modes do not restrict root, so the calls that write are made to fail instead.
    monkeypatch.setattr(filelock, "FileLock", raise_read_only_error)
    monkeypatch.setattr(os, "utime", raise_read_only_error)
    np.testing.assert_array_equal(load_pixels(data_directory), expected)
    with pytest.raises(UserError, match="Read-only file system. Set SETFEAT_CACHE_DIR"):
        load_pixels(data_directory, size=10)


def test_unreadable_images_of_all_splits_are_listed(tmp_path, cache_directory):
    paths = [write_file(write_classes(tmp_path / name, [0], 2) / "class000" / "bad.jpg", "text") for name in "ab"]
    with pytest.raises(UnreadableImagesError) as caught:
        cache.load_all_pixels([(load_labeled_images(tmp_path / name), ResizeSpec(16)) for name in "ab"])
    for path, failure in zip(paths, caught.value.failures, strict=True):
        assert str(path) in failure
    assert {path.suffix for path in cache_directory.iterdir()} <= {".lock"}


def test_unreadable_in_memory_image_is_named_by_index():
    split = load_labeled_images([create_image(0, 0), create_image(0, 1) / 255], ["a", "b"])
    with pytest.raises(UnreadableImagesError, match="index 1 of in-memory data.*dtype=float64"):
        cache.load_pixels(split, ResizeSpec(16))
