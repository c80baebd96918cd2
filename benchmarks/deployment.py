"""Measures the file size, start-up time, latency and memory of each export format, on an otherwise idle Linux machine.

python -m benchmarks.deployment

Each route runs in a new process. Start-up lasts from the import of the runtime to the first label. Latency is the
median time from the bytes of a 640 x 480 JPEG to its label. Memory is the peak resident size of the process.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import setfeat_tf
from benchmarks.runtimes import ROUTES, load_runtime
from benchmarks.sample_data import create_jpeg
from setfeat_tf.runtime.text import format_markdown_table
from tests.helpers.cpp_loader import read_memory

_PHOTO_SIZE = (640, 480)
_CLASS_COUNT = 10
_CALL_COUNT = 15


@functools.cache
def create_classifier(model_name):
    return setfeat_tf.load(model_name).enroll(
        {f"class{index}": create_jpeg(index, _PHOTO_SIZE) for index in range(_CLASS_COUNT)}
    )


def export_route(model_name, route, directory):
    return create_classifier(model_name).export(directory, **ROUTES[route])


def measure_route(export_path, query, thread_count):
    """Returns the table cells for start-up time, latency and memory."""
    start_time = time.perf_counter()
    classify_fn = load_runtime(export_path, thread_count)
    classify_fn(query)
    start_up_time = time.perf_counter() - start_time
    latencies = []
    for _ in range(_CALL_COUNT):
        start_time = time.perf_counter()
        classify_fn(query)
        latencies.append(time.perf_counter() - start_time)
    peak_memory = read_memory(os.getpid(), "VmHWM")
    return [f"{start_up_time:.2f} s", f"{statistics.median(latencies) * 1e3:.0f} ms", f"{peak_memory / 1e6:.0f} MB"]


def compute_size(path):
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["dinov2-small", "setfeat4-mini"])
    parser.add_argument("--threads", type=int, default=os.process_cpu_count())
    arguments = parser.parse_args()

    query = create_jpeg(_CLASS_COUNT, _PHOTO_SIZE)
    context = multiprocessing.get_context("spawn")
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        with ProcessPoolExecutor(2, context) as executor:
            exports = {
                (model_name, route): executor.submit(export_route, model_name, route, Path(directory, str(index)))
                for index, model_name in enumerate(arguments.models)
                for route in ROUTES
            }
        for (model_name, route), export in exports.items():
            with ProcessPoolExecutor(1, context) as executor:
                cells = executor.submit(measure_route, export.result(), query, arguments.threads).result()
            rows.append([model_name, route, f"{compute_size(export.result()) / 1e6:.1f} MB", *cells])
    print(f"{_CLASS_COUNT} classes, {arguments.threads} threads")
    print(format_markdown_table(["Model", "Route", "Size", "Start-up", "Latency", "Memory"], rows))


if __name__ == "__main__":
    main()
