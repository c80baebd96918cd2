"""Sends a mixed load to a SavedModel in the C++ loader from several threads, and checks every result and the memory.

python -m benchmarks.serving_load models/setfeat/1 examples --minutes=10

The export must contain enrolled classes. Each request merges several clients' requests, as a batching server would:
photos, large images, corrupt files, and padded `few_shot` episodes. Each result must equal that of the same image or
episode when it was sent alone before the load. The exit status is 1 if one does not.
"""

import argparse
import collections
import io
import os
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from tests.helpers.cpp_loader import Session, merge_requests, read_memory

_TOLERANCE = 1e-3


def encode_image(image, format_name):
    file = io.BytesIO()
    image.save(file, format_name)
    return file.getvalue()


def create_files(photos):
    """Returns large valid files and invalid files."""
    image = Image.open(io.BytesIO(photos[0])).convert("RGB")
    large_files = [
        encode_image(image.resize((6000, 4000)), "JPEG"),
        encode_image(image.resize((3000, 2000)), "WEBP"),
        encode_image(Image.new("L", (1, 1_000_000), 128), "PNG"),
        encode_image(Image.new("1", (10_950, 10_950), 1), "PNG"),
    ]
    truncated_files = [encode_image(image, format_name)[:700] for format_name in ("JPEG", "PNG")]
    return large_files, [b"", b"<html>", encode_image(Image.new("1", (12_000, 12_000)), "PNG"), *truncated_files]


def rows_match(outputs, row_index, expected_outputs):
    """Returns whether one row of `outputs`, without its padding, equals the only row of `expected_outputs`."""
    for name, (expected,) in expected_outputs.items():
        actual = outputs[name][row_index]
        if np.ndim(expected):
            actual = actual[: len(expected)]
        is_float = outputs[name].dtype == np.float32
        if not (np.allclose(actual, expected, atol=_TOLERANCE) if is_float else np.array_equal(actual, expected)):
            return False
    return True


class MixedLoad:
    """The requests of the load, with their expected results."""

    def __init__(self, session, photos):
        self._session = session
        large_files, invalid_files = create_files(photos)
        self._files = [*photos, *large_files, *invalid_files]
        self._weights = [10] * len(photos) + [2] * len(large_files) + [8] * len(invalid_files)
        self._expected_images = [session.run("serving_default", images=[data]) for data in self._files]
        has_errors = [outputs["error"][0] != b"" for outputs in self._expected_images]
        assert has_errors == [data in invalid_files for data in self._files]
        generator = random.Random(0)
        self._episodes = []
        for index in range(12):
            support_images = generator.sample(photos, generator.randint(1, 6))
            if index % 6 == 0:
                support_images.append(invalid_files[-1])
            labels = [str(position % 3).encode() for position in range(len(support_images))]
            queries = generator.choices(self._files, self._weights, k=generator.randint(1, 4))
            self._episodes.append({"support_images": [support_images], "support_labels": [labels], "images": [queries]})
        self._expected_episodes = [session.run("few_shot", **episode) for episode in self._episodes]

    def send_requests(self, seed, deadline):
        """Returns the counts of requests, of results and of wrong results. A lost result raises an error."""
        generator = random.Random(seed)
        counts = collections.Counter()
        while time.monotonic() < deadline:
            if generator.random() < 0.5:
                indices = generator.choices(range(len(self._files)), self._weights, k=generator.randint(1, 16))
                outputs = self._session.run("serving_default", images=[self._files[index] for index in indices])
                expected = self._expected_images
            else:
                indices = generator.choices(range(len(self._episodes)), k=generator.randint(1, 3))
                outputs = self._session.run("few_shot", **merge_requests([self._episodes[index] for index in indices]))
                expected = self._expected_episodes
            wrong_count = sum(not rows_match(outputs, row, expected[index]) for row, index in enumerate(indices))
            counts.update(requests=1, results=len(indices), wrong=wrong_count)
        return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version_directory", type=Path)
    parser.add_argument("photo_directory", type=Path, help="Contains at least 24 JPEG files, at any depth.")
    parser.add_argument("--minutes", type=int, default=10)
    parser.add_argument("--threads", type=int, default=4)
    arguments = parser.parse_args()

    os.environ.update(TF_NUM_INTEROP_THREADS="4", TF_CPP_MIN_LOG_LEVEL="3")
    photo_paths = random.Random(0).sample(sorted(arguments.photo_directory.rglob("*.jpg")), 24)
    load = MixedLoad(Session(arguments.version_directory), [path.read_bytes() for path in photo_paths])
    start_time = time.monotonic()
    deadline = start_time + 60 * arguments.minutes
    with ThreadPoolExecutor(arguments.threads) as executor:
        futures = [executor.submit(load.send_requests, seed, deadline) for seed in range(arguments.threads)]
        for minute in range(arguments.minutes):
            sizes = []
            while not sizes or time.monotonic() < start_time + 60 * (minute + 1):
                time.sleep(1)
                sizes.append(read_memory(os.getpid(), "VmRSS") / 1e6)
            summary = f"minimum {min(sizes):.0f}, median {statistics.median(sizes):.0f}, maximum {max(sizes):.0f}"
            print(f"Minute {minute + 1}: resident MB: {summary}", flush=True)
        counts = sum((future.result() for future in futures), collections.Counter())
    print(f"{counts['requests']} requests, {counts['results']} results, {counts['wrong']} wrong")
    print(f"Peak resident size: {read_memory(os.getpid(), 'VmHWM') / 1e6:.0f} MB")
    sys.exit(counts["wrong"] > 0)


if __name__ == "__main__":
    main()
