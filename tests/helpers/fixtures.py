"""Small data sets, and functions that run commands."""

import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from setfeat_tf.cli.flags import parse_arguments
from setfeat_tf.config.training import TrainConfig

ROOT = Path(__file__).parents[2]
TINY_RUN = [f"--flagfile={Path(__file__).with_name('tiny_run.flags')}"]


def create_image(class_index, image_index, size=(20, 20)):
    """Returns a smooth image that depends mostly on `class_index`."""
    coarse = np.random.default_rng(class_index).uniform(0, 255, (3, 3, 3))
    coarse += np.random.default_rng([class_index, image_index]).normal(0, 25, coarse.shape)
    return np.asarray(Image.fromarray(coarse.clip(0, 255).astype(np.uint8)).resize(size, Image.Resampling.BICUBIC))


def encode_image(image, format="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_classes(directory, class_indices, image_count):
    for class_index in class_indices:
        for image_index in range(image_count):
            path = directory / f"class{class_index:03d}" / f"{image_index}.png"
            write_file(path, encode_image(create_image(class_index, image_index)))
    return directory


def write_splits(directory, class_count=3, image_count=6):
    for index, split_name in enumerate(("train", "val", "test")):
        write_classes(directory / split_name, range(index * class_count, (index + 1) * class_count), image_count)
    return directory


def parse_train_config(*flags):
    return parse_arguments(TrainConfig, [*TINY_RUN, *flags]).config


def start_command(module, *flags, env=None, **options):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", **(env or {})}
    arguments = [sys.executable, "-m", f"setfeat_tf.{module}", *map(str, flags)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    return subprocess.Popen(arguments, env=environment, **pipes, **options)


def wait_for_exit(process, timeout=900):
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run_command(module, *flags, **options):
    return wait_for_exit(start_command(module, *flags, **options))
