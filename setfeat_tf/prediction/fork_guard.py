"""Rejects use of TensorFlow in a forked process, where it would deadlock on thread pools that no longer exist."""

import functools
import os

from setfeat_tf.errors import UserError


def check_not_forked() -> None:
    """Raises `UserError` if the first call to this function was made in a process that this one was forked from."""
    if _get_first_process_id() != os.getpid():
        raise UserError(
            "TensorFlow cannot run in a process that was forked after a model was loaded. Use the multiprocessing "
            "start method 'spawn' or 'forkserver', and pass the model or the classifier as an argument."
        )


@functools.cache
def _get_first_process_id() -> int:
    return os.getpid()
