"""Times `predict` on files before and after they are cached, and the decoding of 12-megapixel files.

    python -m benchmarks.photo_files --photo_dir=DIRECTORY

The first 1,000 photos under the directory are predicted. HEIC needs the `heic` extra. Run nothing else meanwhile.
"""

import dataclasses
import functools
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image

import setfeat_tf
from benchmarks.measure import measure_seconds
from benchmarks.model_speed import measure_medians
from setfeat_tf.cli import runner
from setfeat_tf.config.model_presets import DEFAULT_MODEL
from setfeat_tf.config.settings import Settings, define_setting
from setfeat_tf.images.sources import iterate_images
from setfeat_tf.runtime.embedding_store import LIMIT_VARIABLE
from setfeat_tf.runtime.text import format_markdown_table

_LARGE_SIZE = (4032, 3024)
_MOSAIC_TILE_SIZE = 504
_LARGE_FILE_COUNT = 8
_ROUND_COUNT = 3


@dataclasses.dataclass(frozen=True)
class PhotoFilesConfig(Settings):
    """The settings of the benchmark."""

    photo_dir: Path = define_setting(Path("data/CUB_200_2011/images"), "A directory of different photos.")
    photo_count: int = define_setting(1000, "The number of photos to predict.", min_value=4)
    model: str = define_setting(DEFAULT_MODEL, "The model to time.")


def measure_cache(model: setfeat_tf.Model, paths: Sequence[str], directory: Path) -> list[str]:
    """Returns the row of a first and a second `predict` command on `paths`, which must print the same."""
    gallery_path = directory / "gallery.npz"
    model.enroll(paths[:4], [0, 0, 1, 1]).save(gallery_path)
    command = [sys.executable, "-m", "setfeat_tf.predict", f"--gallery={gallery_path}", *paths]
    environment = {**os.environ, LIMIT_VARIABLE: "", "SETFEAT_CACHE_DIR": str(directory / "cache")}
    outputs = []
    first_seconds, cached_seconds = (
        measure_seconds(lambda: outputs.append(subprocess.check_output(command, env=environment))) for _ in range(2)
    )
    if outputs[0] != outputs[1]:
        raise RuntimeError("The cache changed the output of `predict`.")
    return [f"{len(paths):,} photos, s", *format_cells(first_seconds, cached_seconds), ""]


def create_mosaic(paths: Sequence[str]) -> Image.Image:
    """Returns a 12-megapixel image that has the detail of a photo."""
    mosaic = Image.new("RGB", _LARGE_SIZE)
    corners = itertools.product(*(range(0, size, _MOSAIC_TILE_SIZE) for size in _LARGE_SIZE))
    for corner, path in zip(corners, itertools.cycle(paths)):
        with Image.open(path) as image:
            mosaic.paste(image.resize((_MOSAIC_TILE_SIZE, _MOSAIC_TILE_SIZE)), corner)
    return mosaic


def measure_decoding(model: setfeat_tf.Model, mosaic: Image.Image, directory: Path) -> Iterator[list[str]]:
    """Yields, for each format, the time to embed a large file and the time to embed its resized pixels."""
    size = model.encoder.image_size
    sources = {"pixels": np.asarray(mosaic.resize((size, size))), "JPEG": directory / "large.jpg"}
    sources["HEIC"] = directory / "large.heic"
    mosaic.save(sources["JPEG"], quality=92)
    pillow_heif.from_pillow(mosaic).save(sources["HEIC"], quality=50, enc_params={"preset": "fast"})
    timers = {
        name: functools.partial(measure_seconds, functools.partial(model.embed, [source] * _LARGE_FILE_COUNT))
        for name, source in sources.items()
    }
    medians = measure_medians(timers, _ROUND_COUNT)
    pixel_time, *file_times = (1000 * seconds / _LARGE_FILE_COUNT for seconds in medians.values())
    for name, file_time in zip(("JPEG", "HEIC"), file_times):
        title = f"{name} of {sources[name].stat().st_size / 1e6:.1f} MB, ms"
        yield [title, *format_cells(file_time, pixel_time), f"{1 - pixel_time / file_time:.0%}"]


def format_cells(total_time: float, reduced_time: float) -> list[str]:
    """Returns both times and their ratio."""
    return [f"{total_time:.1f}", f"{reduced_time:.1f}", f"{total_time / reduced_time:.1f}x"]


def main(config: PhotoFilesConfig) -> None:
    """Prints the table."""
    os.environ[LIMIT_VARIABLE] = "0"
    model = setfeat_tf.load(config.model)
    paths = [str(path) for path in itertools.islice(iterate_images(config.photo_dir), config.photo_count)]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        rows = [
            *measure_decoding(model, create_mosaic(paths), directory),
            measure_cache(model, paths, directory),
        ]
    print(format_markdown_table(("Work", "From new files", "Decoded or cached", "Ratio", "Decoding"), rows))


if __name__ == "__main__":
    runner.run_command(PhotoFilesConfig, main, __doc__)
