"""Loads pickles of plain containers and NumPy arrays, and rejects any that would run other code."""

import collections
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from setfeat_tf.errors import UserError

MAX_BYTES = 32_000_000_000

# NumPy's own constructors can build an array of object pointers from raw bytes, so restricted ones replace them.
_ALLOWED_GLOBALS: dict[tuple[str, str], Any] = {
    ("numpy", "ndarray"): None,
    ("numpy", "dtype"): np.dtype,
    ("numpy.core.multiarray", "_reconstruct"): lambda *_: np.empty(0),
    ("numpy.core.multiarray", "scalar"): lambda dtype, data: np.frombuffer(_encode_latin1(data), dtype)[0],
    ("numpy.core.numeric", "_frombuffer"): lambda data, dtype, shape, order: np.frombuffer(data, dtype).reshape(
        shape, order=order
    ),
    ("_codecs", "encode"): lambda text, _: _encode_latin1(text),
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("collections", "defaultdict"): collections.defaultdict,
    **{("builtins", container.__name__): container for container in (list, dict, tuple, set, frozenset)},
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = (module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins"), name)
        if key not in _ALLOWED_GLOBALS:
            raise UserError(f"would call {module}.{name}; only plain containers and NumPy arrays are allowed.")
        return _ALLOWED_GLOBALS[key]


def load_pickle(path: Path) -> Any:
    """Returns the object in the pickle at `path`, which Python 2 may have written.

    Raises:
        UserError: If the file exceeds `MAX_BYTES`, is not a complete pickle, or refers to any other global.
    """
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} exceeds the limit of {MAX_BYTES // 10**9} GB for a pickle.")
    with path.open("rb") as file:
        if file.peek(64)[:64].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
            raise UserError(f"{path} is an HTML page, not a pickle: its download failed.")
        try:
            return _RestrictedUnpickler(file, encoding="latin1").load()
        except UserError as error:
            raise UserError(f"{path} {error}") from error
        except Exception as error:  # A corrupt pickle can raise almost any exception type.
            raise UserError(f"{path} is truncated or is not a pickle ({type(error).__name__}: {error}).") from error


def _encode_latin1(data: str | bytes) -> bytes:
    """Restores Python 2 bytes, which are unpickled as Latin-1 text."""
    return data.encode("latin1") if isinstance(data, str) else data
