"""Imports TensorFlow with its fastest CPU kernels, on-demand GPU memory, and no start-up log."""

import contextlib
import gc
import os
import platform
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

_import_lock = threading.Lock()


def import_tensorflow() -> None:
    """Call before the first `import tensorflow`. Setting `TF_CPP_MIN_LOG_LEVEL=0` restores the log."""
    with _import_lock:
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
        if "tensorflow" in sys.modules:
            return
        os.environ["KERAS_BACKEND"] = "tensorflow"
        if platform.machine() == "x86_64":
            # TensorFlow disables oneDNN on AVX2 processors, although it is faster there too.
            os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
        if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "3":
            with _pause_garbage_collection():
                _import_without_log()


@contextlib.contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Saves a fifth of the time of an import, which creates many objects and little garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _import_without_log() -> None:
    # C++ code writes the first lines before it reads the log level.
    original_stderr = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as null_device:
            os.dup2(null_device.fileno(), 2)
        import tensorflow as tf
    finally:
        os.dup2(original_stderr, 2)
        os.close(original_stderr)
    tf.get_logger().setLevel("ERROR")
