"""The gallery file: the examples, the model that embedded them, and the head that was fitted on them."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from setfeat_tf.enrollment.gallery import Example, Gallery
from setfeat_tf.errors import CorruptFileError, UserError
from setfeat_tf.runtime.archive import Archive

_HEAD_PREFIX = "head."


@dataclasses.dataclass(frozen=True, eq=False)
class GalleryFile:
    """The contents of a gallery file. Version 1 has only `gallery`.

    Attributes:
        gallery: The examples.
        model_source: The model's name or absolute path; `None` if it was not loaded from either.
        head_description: The result of `head.describe_head` when the head was fitted.
        head_arrays: The result of `ClassifierHead.to_arrays`.
    """

    gallery: Gallery
    model_source: str | None
    head_description: dict[str, Any]
    head_arrays: dict[str, np.ndarray]

    def save(self, path: Path) -> None:
        """Writes the file atomically. Raises `UserError` if `path` is a file of another kind."""
        header = {
            "fingerprint": self.gallery.fingerprint,
            "model": self.model_source,
            "examples": self.gallery.examples,
            "head": self.head_description,
        }
        head_arrays = {_HEAD_PREFIX + name: array for name, array in self.head_arrays.items()}
        Archive("gallery", header, {"sets": self.gallery.sets, **head_arrays}).save(path)

    @classmethod
    def load(cls, path: Path) -> GalleryFile:
        """Reads a file of any version. Raises `UserError` if it is unreadable, corrupt, or not a gallery."""
        archive = Archive.load(path, "gallery")
        header = archive.header
        try:
            sets = archive.arrays["sets"][:, None] if header["version"] == 1 else archive.arrays["sets"]
            examples = (Example(*fields) for fields in header["examples"])
            gallery = Gallery.from_examples(header["fingerprint"], examples, sets)
        except (KeyError, TypeError, ValueError) as error:
            raise CorruptFileError(f"{path} is a corrupt gallery ({error!r})") from error
        head_arrays = {
            name.removeprefix(_HEAD_PREFIX): array
            for name, array in archive.arrays.items()
            if name.startswith(_HEAD_PREFIX)
        }
        return cls(gallery, header.get("model"), header.get("head", {}), head_arrays)


@contextlib.contextmanager
def lock_gallery_file(path: Path) -> Iterator[None]:
    """Excludes other writers of the gallery at `path`, whose symbolic links must already be resolved."""
    try:
        with filelock.FileLock(path.parent / f".{path.name}.lock"):
            yield
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}; existing files are intact") from error
