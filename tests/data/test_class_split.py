"""Deriving val and test splits by class."""

import numpy as np
import pytest

from setfeat_tf.config.data import DataConfig
from setfeat_tf.data import class_split
from setfeat_tf.data.sources import SPLIT_NAMES, load_dataset
from setfeat_tf.errors import UserError
from tests.data import layout_writers
from tests.data.layout_writers import load_path
from tests.helpers.fixtures import create_image, write_classes, write_splits


def derive_split(class_names, split_names=SPLIT_NAMES, **options):
    images = [create_image(index, 0, (4, 4)) for index in range(len(class_names))]
    return load_dataset(DataConfig(), split_names, data=(images, class_names), **options).get_class_split()


def test_hash_split_matches_version_1():
    classes = class_split.split_classes_by_hash(list("abcdefghijkl"), ["val", "test"])
    assert classes == {"train": set("bfij"), "val": set("acdl"), "test": set("eghk")}


def test_unsplit_directory_is_split_by_class_independently_of_its_path(tmp_path):
    dataset = load_path(write_classes(tmp_path / "original", range(219), 1))
    classes = dataset.get_class_split()
    assert [len(classes[name]) for name in SPLIT_NAMES] == [140, 35, 44]
    assert len(set().union(*classes.values())) == 219
    assert dataset.description["splits"]["val"]["class_names"] == classes["val"]
    assert "seed" in dataset.description["class_split"]
    moved_directory = (tmp_path / "original").rename(tmp_path / "moved")
    assert load_path(moved_directory, ["test"]).get_class_split() == {"test": classes["test"]}


def test_missing_val_split_is_taken_from_train(tmp_path):
    write_classes(tmp_path / "train", range(12), 1)
    write_classes(tmp_path / "test", range(12, 15), 1)
    assert [len(split.class_names) for split in load_path(tmp_path).splits.values()] == [7, 5, 3]


def test_only_requested_splits_must_exist(tmp_path):
    write_classes(tmp_path / "test", range(3), 2)
    assert len(load_path(tmp_path, ["test"]).splits["test"].labels) == 6
    with pytest.raises(UserError, match="has test, but no train or val split"):
        load_path(tmp_path)


def test_too_few_classes_are_tested_but_not_split():
    assert derive_split(["a", "b", "c"], ["test"]) == {"test": ["a", "b", "c"]}
    assert derive_split(["a", "b", "c"], ["test"], base_classes=["b"]) == {"test": ["a", "c"]}
    with pytest.raises(UserError, match="3 classes are too few.*predict"):
        derive_split(["a", "b", "c"])


def test_splits_that_share_classes_are_rejected(tmp_path):
    write_classes(write_splits(tmp_path) / "test", [1], 2)
    with pytest.raises(UserError, match="train and test share the classes class001.*split by class"):
        load_path(tmp_path)


def test_split_all_rejects_data_with_splits(tmp_path):
    with pytest.raises(UserError, match="`split=all` requires data without splits"):
        load_path(write_splits(tmp_path), ["all"])


def test_added_classes_never_move_base_class_into_test():
    unguarded_leak_count = 0
    for seed in range(12):
        names = [f"{value:x}" for value in np.random.default_rng(seed).integers(2**40, size=35)]
        recorded = derive_split(names[:30])
        base_classes = set(recorded["train"])
        if not base_classes.isdisjoint(derive_split(names, ["test"])["test"]):
            unguarded_leak_count += 1
        guarded = derive_split(names, base_classes=base_classes)
        assert base_classes.isdisjoint(guarded["val"] + guarded["test"])
        assert len(guarded["test"]) == 7
        assert derive_split(names[:30], base_classes=base_classes) == recorded
        assert derive_split(names, ["val", "test"], recorded_split=recorded) == {
            "val": recorded["val"],
            "test": recorded["test"],
        }
    assert unguarded_leak_count > 0


def test_recorded_split_of_other_data_has_no_effect():
    names = list("abcdefghijkl")
    assert derive_split(names, recorded_split={"train": ["x"], "val": ["y"], "test": ["z"]}) == derive_split(names)


def test_cub_split_excludes_base_classes(tmp_path):
    layout_writers.write_official_cub(tmp_path)
    with pytest.raises(UserError, match=r"trained on 1 of the 8 classes \(003.bird\).*too few for a test split"):
        load_dataset(DataConfig(tmp_path), ["test"], base_classes=["003.bird"])
