"""Reads any labeled image data set of TensorFlow Datasets. The network is used only if a download is requested."""

import functools
import logging
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import absl.logging
import tensorflow_datasets as tfds
from tensorflow_datasets.core import visibility
from tensorflow_datasets.core.utils import gcs_utils

from setfeat_tf.data.readers import split_names, tfds_builders
from setfeat_tf.data.split import DatasetSource, Split, compute_file_fingerprint
from setfeat_tf.errors import UserError
from setfeat_tf.images.image_source import ImageSource

_COMMUNITY_NAME = re.compile(r"[^/:]+:[^0-9*]")  # namespace:name, as opposed to name:version.
_BATCH_SIZE = 256

logger = logging.getLogger(__name__)


def open_dataset(name: str, data_dir: Path | None, download: bool) -> DatasetSource:
    """Opens the TFDS data set `name` in `data_dir`, preparing it first if it is absent and `download` is true.

    Raises:
        UserError: If the data set is unknown, absent, not one of labeled images, or cannot be prepared.
    """
    disable_remote_lookups()
    builder = _create_builder(name, data_dir)
    if not builder.is_prepared():
        if not download:
            raise UserError(f"Found no {name} in {builder.data_dir}. Set `download` to fetch it, or set `data_dir`.")
        builder = _download_and_prepare(name, data_dir)
    layout = f"TFDS {builder.info.full_name}"
    # Other splits, such as Omniglot's small1, often repeat the images of the standard ones.
    standard_splits = split_names.group_by_split((split, split) for split in builder.info.splits)
    if isinstance(builder, tfds_builders.ClassSplitBuilder):
        readers = {name: functools.partial(_read_splits, builder, [split]) for name, split in standard_splits.items()}
        return DatasetSource(layout, readers)
    tfds_splits = list(standard_splits.values() or builder.info.splits)
    readers = {"all": functools.partial(_read_splits, builder, tfds_splits)}
    return DatasetSource(layout, readers, is_cub=builder.name == "caltech_birds2011")


def disable_remote_lookups() -> None:
    """Stops TFDS from querying Google Cloud Storage, which also probes the cloud metadata address.

    TFDS has no public switch for this. These are the only private TFDS names that the package uses, and
    tests/data/test_tfds.py fails if the library stops using them.
    """
    os.environ["NO_GCE_CHECK"] = "true"
    gcs_utils._is_gcs_disabled = True
    visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])  # The index of community data sets is remote.


def _create_builder(name: str, data_dir: Path | None) -> Any:
    absl.logging.set_verbosity(absl.logging.ERROR)
    if _COMMUNITY_NAME.match(name):
        raise UserError(f"`dataset=tfds:{name}` is a community data set, whose code would be downloaded and run.")
    try:
        builder = tfds.builder(name, data_dir=data_dir)
    except (ValueError, AssertionError) as error:
        raise UserError(f"TensorFlow Datasets cannot open {name!r}: {str(error).splitlines()[0]}") from error
    if _find_feature_names(builder) is None:
        raise UserError(
            f"{builder.name} is not a labeled image data set. Its features: {', '.join(builder.info.features.keys())}"
        )
    return builder


def _download_and_prepare(name: str, data_dir: Path | None, force_download: bool = False) -> Any:
    """Returns the prepared builder. If the files of an earlier attempt are unusable, downloads them again."""
    builder = _create_builder(name, data_dir)
    download_directory = Path(builder.data_dir_root, "downloads", builder.name)
    has_earlier_downloads = any(download_directory.glob("*"))
    mode = tfds.GenerateMode.FORCE_REDOWNLOAD if force_download else tfds.GenerateMode.REUSE_DATASET_IF_EXISTS
    try:
        config = tfds.download.DownloadConfig(download_mode=mode, try_download_gcs=False)
        builder.download_and_prepare(download_config=config)
    except Exception as error:  # Each data set's builder raises its own exception types.
        # These come from the network or this machine, rather than from the contents of a file.
        is_environment_error = isinstance(error, tfds.download.DownloadError | OSError | ImportError | MemoryError)
        if has_earlier_downloads and not force_download and not is_environment_error:
            logger.warning("The earlier download of %s is unusable; downloading it again.", name)
            shutil.rmtree(download_directory)  # TFDS rejects a download that differs from the one recorded there.
            return _download_and_prepare(name, data_dir, force_download=True)
        raise UserError(f"Cannot prepare {name}: {' '.join(str(error).split())[:500]}") from error
    return builder


def _find_feature_names(builder: Any) -> tuple[str, str] | None:
    """Returns the names of the image and label features: the supervised pair, or else the first of each type."""
    features = builder.info.features
    candidates = (*(builder.info.supervised_keys or ()), "image", "label", *features.keys())
    names = [name for name in candidates if isinstance(name, str) and name in features]
    has_text_labels = isinstance(builder, tfds_builders.ClassSplitBuilder)
    label_type = tfds.features.Text if has_text_labels else tfds.features.ClassLabel
    image_names = [name for name in names if isinstance(features[name], tfds.features.Image)]
    label_names = [name for name in names if isinstance(features[name], label_type)]
    return (image_names[0], label_names[0]) if image_names and label_names else None


def _read_splits(builder: Any, tfds_splits: Sequence[str]) -> Split:
    feature_names = _find_feature_names(builder)
    assert feature_names is not None
    image_key, label_key = feature_names

    def iterate_feature(key: str) -> Iterator[Any]:
        decoders = {key: tfds.decode.SkipDecoding()} if key == image_key else None
        for split in tfds_splits:
            dataset = builder.as_dataset(
                split,
                decoders=tfds.decode.PartialDecoding({key: True}, decoders),
                read_config=tfds.ReadConfig(try_autocache=False),
            )
            for batch in dataset.batch(_BATCH_SIZE).as_numpy_iterator():
                yield from batch[key]

    def get_class_name(label: Any) -> str | None:
        if isinstance(label, bytes):
            return label.decode()
        return builder.info.features[label_key].int2str(label) if label >= 0 else None  # A withheld label is -1.

    names = [get_class_name(label) for label in iterate_feature(label_key)]

    def get_images() -> Iterator[ImageSource]:
        return (encoded for encoded, name in zip(iterate_feature(image_key), names) if name is not None)

    fingerprint = compute_file_fingerprint(sorted(Path(builder.data_dir).iterdir()))
    origin = f"{builder.data_dir} ({', '.join(tfds_splits)})"
    return Split.from_class_names([name for name in names if name is not None], get_images, origin, fingerprint)
