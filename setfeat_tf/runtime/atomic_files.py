"""Replaces files atomically."""

import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from setfeat_tf.errors import UserError

_TEMPORARY_NAME = re.compile(r"\..+\.[0-9a-f]{8}\.partial")


def create_temporary_path(path: Path) -> Path:
    """Returns a hidden, unused sibling of `path`."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def remove_temporary_paths(directory: Path) -> None:
    """Deletes the entries of `directory` that `create_temporary_path` named and an interrupted write left behind."""
    for path in list(directory.glob(".*.partial")):
        if not _TEMPORARY_NAME.fullmatch(path.name):
            continue
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


@contextlib.contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """Yields a binary file that replaces `path` once it is complete and on disk.

    If `path` is a symbolic link, its target is replaced. An existing file keeps its permissions.

    Raises:
        UserError: If the file cannot be written. `path` is then unchanged.
    """
    target = Path(os.path.realpath(path))
    temporary_path = create_temporary_path(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with temporary_path.open("w+b") as file:
            if target.exists():
                shutil.copymode(target, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}; existing files are intact") from error
    finally:
        with contextlib.suppress(OSError):
            temporary_path.unlink()


def write_json(path: Path, value: Any) -> None:
    """Writes `value` to `path` atomically."""
    with open_atomic(path) as file:
        file.write(json.dumps(value, indent=2).encode() + b"\n")
