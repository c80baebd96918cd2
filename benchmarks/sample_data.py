"""Generated photos for the speed benchmarks, whose results do not depend on the content."""

import io
from pathlib import Path

import numpy as np
from PIL import Image


def create_jpeg(seed: int, size: tuple[int, int] = (84, 84)) -> bytes:
    """Returns a smooth random JPEG file of `size`, as (width, height)."""
    coarse = np.random.default_rng(seed).integers(0, 256, (size[1] // 6, size[0] // 6, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC).save(file, "JPEG")
    return file.getvalue()


def write_classes(directory: Path, class_count: int, image_count: int, first_class: int = 0) -> Path:
    """Writes a subdirectory of `image_count` different photos for each class, and returns `directory`."""
    for class_index in range(first_class, first_class + class_count):
        class_directory = directory / f"class{class_index}"
        class_directory.mkdir(parents=True)
        for image_index in range(image_count):
            (class_directory / f"{image_index}.jpg").write_bytes(create_jpeg(class_index * 10_000 + image_index))
    return directory


def write_splits(directory: Path) -> Path:
    """Writes 64 training classes and minimal validation and test splits, and returns `directory`."""
    write_classes(directory / "train", 64, 20)
    write_classes(directory / "val", 2, 2, first_class=64)
    write_classes(directory / "test", 2, 2, first_class=66)
    return directory
