"""Processes image sources on a thread pool, with a bound in bytes on the sources that wait in memory."""

import concurrent.futures
import itertools
import os
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from PIL import Image

from setfeat_tf.images.image_source import ImageSource

MAX_READ_AHEAD_BYTES = 512 * 2**20
_MAX_WORKERS = 16
_BATCH_SIZE = 16


def map_with_read_ahead[T](function: Callable[[ImageSource], T], sources: Iterable[ImageSource]) -> Iterator[T]:
    """Yields `function(source)` for each source, in order.

    The unprocessed sources take at most `MAX_READ_AHEAD_BYTES`, plus two images. A source that is too large for its
    fraction of that limit is processed on the calling thread.
    """
    worker_count = min(_MAX_WORKERS, os.process_cpu_count() or 1)
    buffer_size = 2 * worker_count
    max_batch_bytes = MAX_READ_AHEAD_BYTES // (buffer_size + 1)

    def select_batch_size(source: ImageSource) -> int:
        """Returns 0 for a source that is too large to queue."""
        byte_count = _count_bytes(source)
        if byte_count > max_batch_bytes:
            return 0
        return _BATCH_SIZE if byte_count * _BATCH_SIZE <= max_batch_bytes else 1

    def create_batches() -> Iterator[Iterable[T]]:
        for batch_size, group in itertools.groupby(sources, select_batch_size):
            if batch_size:
                # `map` is lazy, so the worker that converts it to a list calls `function`.
                yield from (map(function, batch) for batch in itertools.batched(group, batch_size, strict=False))
            else:
                yield from ([function(source)] for source in group)

    with concurrent.futures.ThreadPoolExecutor(worker_count) as executor:
        batch_results: Iterator[list[T]] = executor.map(list, create_batches(), buffersize=buffer_size)
        yield from itertools.chain.from_iterable(batch_results)


def _count_bytes(source: ImageSource) -> int:
    if isinstance(source, Image.Image):
        return 4 * source.width * source.height
    if isinstance(source, np.ndarray):
        return source.nbytes
    return len(source) if isinstance(source, bytes) else 0
