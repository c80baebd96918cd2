"""Times the named models against Hugging Face transformers in alternation, and prints the medians.

    python -m venv .venv-torch && .venv-torch/bin/pip install torch transformers pillow
    python -m benchmarks.model_speed --torch_python=.venv-torch/bin/python

transformers runs the same networks at 224 pixels; against `siglip2-dinov2-fast`, it runs only SigLIP 2. The embedding
cache is off. Run nothing else meanwhile.
"""

import dataclasses
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

import setfeat_tf
from setfeat_tf.cli import runner
from setfeat_tf.config.model_presets import DEFAULT_MODEL, HUB_MODEL_NAMES, MODEL_PRESETS
from setfeat_tf.config.settings import Settings, define_setting
from setfeat_tf.modeling.backbones.hub import fetch_checkpoints
from setfeat_tf.runtime.embedding_store import LIMIT_VARIABLE
from setfeat_tf.runtime.text import format_markdown_table

_BASELINE_SCRIPT = str(Path(__file__).with_name("transformers_peer.py"))
_MIN_IMAGE_COUNT = 2  # Short timings alternate quickly, so a change in the machine's speed affects both sides.
_PEERS = {"siglip2-dinov2-fast": "siglip2-base"}
_PEER_STYLES = ("float32", "bfloat16", "compiled")


@dataclasses.dataclass(frozen=True)
class SpeedConfig(Settings):
    """The settings of the benchmark."""

    models: tuple[str, ...] = define_setting(HUB_MODEL_NAMES, "The models whose embedding is timed.")
    peer_style: str = define_setting(
        "float32", "The dtype in transformers, or float32 under torch.compile.", choices=_PEER_STYLES
    )
    torch_python: str = define_setting(sys.executable, "An interpreter that has torch and transformers.")
    rounds: int = define_setting(5, "The number of timings of each task.", min_value=1)
    batch_size: int = define_setting(8, "The number of images in a call of either side.", min_value=2)
    startup: bool = define_setting(True, "Also time the first prediction of the default model.")


def measure_medians(timers: Mapping[str, Callable[[], float]], round_count: int) -> dict[str, float]:
    """Calls the timers in turn, and returns the median of each. An extra first round is the warm-up."""
    rounds = [[timer() for timer in timers.values()] for _ in range(round_count + 1)]
    return {name: statistics.median(samples[1:]) for name, samples in zip(timers, zip(*rounds))}


def time_embedding(model: setfeat_tf.Model, image_count: int, batch_size: int) -> float:
    """Returns the milliseconds per image that `Model.embed` takes."""
    size = model.encoder.image_size
    pixels = np.random.default_rng(0).integers(0, 256, (image_count, size, size, 3), np.uint8)
    start_time = time.perf_counter()
    for start in range(0, image_count, batch_size):
        model.embed(pixels[start : start + batch_size])
    return 1000 * (time.perf_counter() - start_time) / image_count


def time_baseline_embedding(worker: subprocess.Popen, image_count: int, batch_size: int) -> float:
    """Returns the milliseconds per image that transformers takes."""
    print(image_count, batch_size, file=worker.stdin, flush=True)
    return 1000 * float(worker.stdout.readline()) / image_count


def time_first_result(command: Sequence[str]) -> float:
    """Returns the seconds from the start of `command` to the line after its heading."""
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdout.readline()
        if not process.stdout.readline():
            raise RuntimeError(f"The command printed no result: {' '.join(command)}")
        return time.perf_counter() - start_time


def measure_embedding(
    model: setfeat_tf.Model, worker: subprocess.Popen, batch_size: int, round_count: int
) -> dict[str, float]:
    """Returns the median milliseconds per image of `model` and of transformers."""
    image_count = max(batch_size, _MIN_IMAGE_COUNT)
    timers = {
        model.source: functools.partial(time_embedding, model, image_count, batch_size),
        "transformers": functools.partial(time_baseline_embedding, worker, image_count, batch_size),
    }
    return measure_medians(timers, round_count)


def measure_startup(
    model: setfeat_tf.Model, baseline_command: Sequence[str], directory: Path, round_count: int
) -> dict[str, float]:
    """Returns the median seconds to the first prediction from a saved gallery of five classes."""
    images = np.random.default_rng(0).integers(0, 256, (6, 480, 640, 3), np.uint8)
    query_path = str(directory / "query.jpg")
    Image.fromarray(images[0]).save(query_path)
    classifier = model.enroll(images[1:], range(5))
    classifier.save(directory / "gallery.npz")
    np.save(directory / "prototypes.npy", classifier.gallery.sets[:, 0, -1])
    commands = {
        model.source: [sys.executable, "-m", "setfeat_tf.predict", f"--gallery={directory}/gallery.npz", query_path],
        "transformers": [*baseline_command, f"{directory}/prototypes.npy", query_path],
    }
    timers = {name: functools.partial(time_first_result, command) for name, command in commands.items()}
    return measure_medians(timers, round_count)


def format_cells(medians: Mapping[str, float], decimal_count: int = 0) -> list[str]:
    """Returns the product's time, the baseline's, and the speedup."""
    median, baseline = medians.values()
    return [f"{median:.{decimal_count}f}", f"{baseline:.{decimal_count}f}", f"{baseline / median:.2f}x"]


def create_peer_command(config: SpeedConfig, model_name: str, task: str) -> list[str]:
    """Returns the command that runs `task` of the baseline script on the peer networks of `model_name`."""
    directories = fetch_checkpoints(MODEL_PRESETS[_PEERS.get(model_name, model_name)].checkpoints)
    return [config.torch_python, _BASELINE_SCRIPT, task, config.peer_style, *map(str, directories)]


def measure_model(config: SpeedConfig, model_name: str) -> list[str]:
    """Returns the row of one model."""
    model = setfeat_tf.load(model_name)
    command = create_peer_command(config, model_name, "embed")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:
        medians = [measure_embedding(model, worker, size, config.rounds) for size in (1, config.batch_size)]
    return [model_name, *format_cells(medians[0]), *format_cells(medians[1])]


def main(config: SpeedConfig) -> None:
    """Prints the tables."""
    os.environ[LIMIT_VARIABLE] = "0"
    headings = ("ms an image", "One image", "transformers", "Speedup", "A batch", "transformers", "Speedup")
    print(format_markdown_table(headings, [measure_model(config, name) for name in config.models]), flush=True)
    if config.startup:
        command = create_peer_command(config, DEFAULT_MODEL, "predict")
        with tempfile.TemporaryDirectory() as directory:
            medians = measure_startup(setfeat_tf.load(), command, Path(directory), config.rounds)
        row = ["First prediction", *format_cells(medians, 1)]
        print("", format_markdown_table(("Seconds", DEFAULT_MODEL, "transformers", "Speedup"), [row]), sep="\n")


if __name__ == "__main__":
    runner.run_command(SpeedConfig, main, __doc__)
