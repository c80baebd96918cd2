"""Preparation through the real TensorFlow Datasets, from the test's own server on loopback."""

import functools
import http.server
import io
import socket
import tarfile
import threading
from pathlib import Path
from typing import NamedTuple

import pytest
import tensorflow_datasets as tfds
from tensorflow_datasets.core import visibility
from tensorflow_datasets.core.utils import gcs_utils

from setfeat_tf.data.readers import tfds_builders, tfds_reader
from setfeat_tf.data.sources import SPLIT_NAMES
from setfeat_tf.errors import UserError
from tests.data import layout_writers
from tests.data.layout_writers import get_expected_groups, group_pixels_by_class, load_path
from tests.helpers.fixtures import create_image, encode_image, write_file


class SetfeatTestArchive(tfds.core.GeneratorBasedBuilder):
    """A data set that is split by image, as most of TFDS is, and withholds some labels."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {"photo": tfds.features.Image(), "species": tfds.features.ClassLabel(num_classes=8)}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, manager):
        directory = manager.download_and_extract(f"{tfds_builders.HOST}/photos.tar")
        return {"train": self._generate_examples(directory, (0, 1)), "test": self._generate_examples(directory, (2, 3))}

    def _generate_examples(self, directory, image_indices):
        for class_index in range(8):
            for index in image_indices:
                key = f"{class_index}_{index}"
                yield key, {"photo": directory / f"{key}.png", "species": class_index if index < 3 else -1}


class Server(NamedTuple):
    directory: Path
    resolved_hosts: list[str]


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves a directory as the download host. Python can resolve no other host."""
    directory = tmp_path / "served"
    directory.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    http_server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(tfds_builders, "HOST", f"http://127.0.0.1:{http_server.server_port}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    resolved_hosts = []
    get_address_info = socket.getaddrinfo

    def resolve_only_loopback(host, *args, **kwargs):
        resolved_hosts.append(host)
        assert host == "127.0.0.1"
        return get_address_info(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_only_loopback)
    yield Server(directory, resolved_hosts)
    http_server.shutdown()
    http_server.server_close()
    assert set(resolved_hosts) <= {"127.0.0.1"}


def write_archive(directory, contents_by_name):
    with tarfile.open(directory / "photos.tar", "w") as archive:
        for name, contents in contents_by_name.items():
            member = tarfile.TarInfo(name)
            member.size = len(contents)
            archive.addfile(member, io.BytesIO(contents))


def write_photo_archive(directory):
    keys = [(class_index, index) for class_index in range(8) for index in range(4)]
    write_archive(directory, {f"{key[0]}_{key[1]}.png": encode_image(create_image(*key)) for key in keys})


@pytest.mark.parametrize(
    ("name", "write_layout"),
    [("mini_imagenet", layout_writers.write_class_dict_pickles), ("tiered_imagenet", layout_writers.write_png_pickles)],
)
def test_benchmark_is_downloaded_on_request_and_then_read_by_path(tmp_path, server, name, write_layout):
    write_layout(server.directory)
    with pytest.raises(UserError, match="Set `download`"):
        load_path(tmp_path / "data", dataset=name)
    assert not server.resolved_hosts
    load_path(tmp_path / "data", ["val"], dataset=name, download=True)
    assert server.resolved_hosts
    server.resolved_hosts.clear()
    for settings in ({"dataset": name, "download": True}, {"dataset": name}, {}):
        for split_name, split in load_path(tmp_path / "data", **settings).splits.items():
            assert group_pixels_by_class(split) == get_expected_groups(split_name)
    assert not server.resolved_hosts


def test_generic_data_set_is_split_by_class(tmp_path, server):
    write_photo_archive(server.directory)
    splits = load_path(tmp_path / "data", dataset="tfds:setfeat_test_archive", download=True).splits
    assert [len(split.class_names) for split in splits.values()] == [4, 2, 2]
    expected = set.union(*map(get_expected_groups, SPLIT_NAMES))
    assert set.union(*map(group_pixels_by_class, splits.values())) == expected


def test_archive_cannot_write_outside_its_directory(tmp_path, server):
    write_archive(server.directory, {"../../../../escaped.txt": b"text"})
    with pytest.raises(UserError, match="Cannot prepare"):
        load_path(tmp_path / "parent" / "data", dataset="tfds:setfeat_test_archive", download=True)
    assert not list(tmp_path.rglob("escaped.txt"))


@pytest.mark.parametrize(
    ("name", "write_layout", "message"),
    [
        ("mini_imagenet", layout_writers.write_class_dict_pickles, "is an HTML page"),
        ("tfds:setfeat_test_archive", write_photo_archive, "Cannot prepare"),
    ],
)
def test_corrupt_download_is_reported_and_then_downloaded_again(tmp_path, server, name, write_layout, message):
    write_layout(server.directory)
    for path in list(server.directory.iterdir()):
        write_file(path, "<html>Too many requests</html>")
    with pytest.raises(UserError, match=message):
        load_path(tmp_path / "data", dataset=name, download=True)
    write_layout(server.directory)
    assert len(load_path(tmp_path / "data", dataset=name, download=True).splits["test"].labels) == 6


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cifar100", "Set `download`"),
        ("caltech_birds2011", "Set `download`"),
        ("no_such_set", "cannot open"),
        ("imdb_reviews", "not a labeled image data set"),
        ("huggingface:mnist", "community data set"),
    ],
)
def test_nothing_is_downloaded_by_default(tmp_path, server, name, message):
    with pytest.raises(UserError, match=message):
        load_path(tmp_path / "data", dataset=f"tfds:{name}")
    assert not server.resolved_hosts


def test_private_switch_stops_cloud_storage_lookups(tmp_path, monkeypatch):
    # The bucket is replaced by a local directory, so the test observes lookups without any connection.
    monkeypatch.setattr(gcs_utils, "gcs_path", tmp_path.joinpath)
    write_file(tmp_path / "dataset_info" / "birds" / "dataset_info.json", "{}")
    write_file(tmp_path / "datasets" / "birds" / "dataset_info.json", "{}")
    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", False)
    assert gcs_utils.gcs_dataset_info_files("birds")
    assert gcs_utils.is_dataset_on_gcs("birds")
    tfds_reader.disable_remote_lookups()
    assert gcs_utils.gcs_dataset_info_files("birds") is None
    assert not gcs_utils.is_dataset_on_gcs("birds")


def test_private_switch_hides_community_data_sets():
    visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC, visibility.DatasetType.COMMUNITY_PUBLIC])
    assert visibility.DatasetType.COMMUNITY_PUBLIC.is_available()
    tfds_reader.disable_remote_lookups()
    assert not visibility.DatasetType.COMMUNITY_PUBLIC.is_available()
