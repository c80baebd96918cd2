"""Restricted unpickling, and the errors of the pickle readers."""

import os
import pickle

import numpy as np
import pytest

from setfeat_tf.data.readers import pickles, safe_pickle
from setfeat_tf.errors import UserError
from tests.data import layout_writers
from tests.helpers.fixtures import write_file


def test_pickle_that_calls_function_is_rejected(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    with pytest.raises(UserError, match=r"would call \w+.mkdir"):
        safe_pickle.load_pickle(write_file(tmp_path / "data.pkl", pickle.dumps({"image_data": DirectoryCreator()})))
    assert not (tmp_path / "created").exists()


def test_python_2_pickle_is_read(tmp_path):
    stream = (
        b"\x80\x02cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x02\x85"
        b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89U\x02\xff\x80tb."
    )
    assert safe_pickle.load_pickle(write_file(tmp_path / "old.pkl", stream)).tolist() == [255, 128]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n<!DOCTYPE html><title>Quota exceeded</title>", "is an HTML page"),
        (pickle.dumps(np.zeros(999))[:300], "is truncated"),
        (pickle.dumps([1]), "does not contain image_data"),
    ],
    ids=["html", "truncated", "other_content"],
)
def test_invalid_pickle_is_rejected_with_cause(tmp_path, content, cause):
    with pytest.raises(UserError, match=f"train.pkl {cause}"):
        pickles.read_class_dict(write_file(tmp_path / "train.pkl", content))


def test_corrupt_train_file_does_not_prevent_testing(tmp_path):
    layout_writers.write_png_pickles(tmp_path)
    write_file(tmp_path / "tiered-imagenet-train_images_png.pkl", b"\x80\x03")
    assert len(layout_writers.load_path(tmp_path, ["test"]).splits["test"].labels) == 6
    with pytest.raises(UserError, match="train_images_png.pkl is truncated"):
        layout_writers.load_path(tmp_path)
