import pickle

import pytest

from setfeat_tf.errors import UnreadableImagesError, UserError
from setfeat_tf.runtime.archive import Archive
from setfeat_tf.runtime.atomic_files import open_atomic
from tests.helpers.fixtures import write_file


def test_write_follows_a_link_and_keeps_the_mode(tmp_path):
    target = write_file(tmp_path / "target", "old")
    target.chmod(0o600)
    (tmp_path / "link").symlink_to(target)
    with open_atomic(tmp_path / "link") as file:
        file.write(b"new")
    assert (tmp_path / "link").is_symlink()
    assert target.read_text() == "new"
    assert target.stat().st_mode & 0o777 == 0o600


def test_interrupted_write_keeps_the_old_file(tmp_path):
    path = write_file(tmp_path / "file", "old")
    with pytest.raises(KeyboardInterrupt), open_atomic(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


def test_archive_does_not_replace_a_file_of_another_kind(tmp_path):
    write_file(tmp_path / "notes.txt", "notes")
    Archive("model", {}, {}).save(tmp_path / "model.npz")
    for name in ("notes.txt", "model.npz"):
        with pytest.raises(UserError, match="not a setfeat-tf gallery"):
            Archive("gallery", {}, {}).save(tmp_path / name)
    assert (tmp_path / "notes.txt").read_text() == "notes"


def test_unreadable_images_error_can_be_pickled():
    assert pickle.loads(pickle.dumps(UnreadableImagesError(["a", "b"]))).failures == ["a", "b"]
