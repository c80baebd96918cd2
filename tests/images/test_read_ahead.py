import os

import numpy as np
import pytest

from setfeat_tf.images import read_ahead

MAX_BYTES = 500_000


@pytest.fixture(autouse=True)
def reduce_limit(monkeypatch):
    monkeypatch.setattr(read_ahead, "MAX_READ_AHEAD_BYTES", MAX_BYTES)


def test_results_keep_source_order_for_mixed_sizes():
    sizes = np.random.default_rng(0).choice([2, 2, 2, 110, 600], 200)
    sources = (np.full((size, size), index, np.uint8) for index, size in enumerate(sizes))
    assert list(read_ahead.map_with_read_ahead(np.max, sources)) == list(range(200))


@pytest.mark.parametrize("size", [10, 30, 60, 120])
@pytest.mark.parametrize("cpu_count", [1, 64])
def test_sources_read_before_first_result_fit_limit(monkeypatch, size, cpu_count):
    monkeypatch.setattr(os, "process_cpu_count", lambda: cpu_count)
    read_indices = []

    def generate_sources():
        for index in range(10_000):
            read_indices.append(index)
            yield np.zeros((size, size), np.uint8)

    next(read_ahead.map_with_read_ahead(np.max, generate_sources()))
    assert (len(read_indices) - 2) * size**2 <= MAX_BYTES


def test_oversized_source_is_processed_before_next_is_read():
    events = []

    def generate_sources():
        for _ in range(3):
            events.append("read")
            yield bytes(MAX_BYTES)

    list(read_ahead.map_with_read_ahead(lambda source: events.append("process"), generate_sources()))
    assert events == ["read", "process"] * 3
