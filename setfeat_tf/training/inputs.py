"""Resolves the derived settings of a run, and decodes its images."""

import dataclasses
import hashlib
import math
from collections.abc import Sequence

import numpy as np

from setfeat_tf.config.training import PHOTO_SETTINGS, AugmentationConfig, TrainConfig
from setfeat_tf.data import cache
from setfeat_tf.data.duplicates import measure_source_size
from setfeat_tf.data.sources import Dataset
from setfeat_tf.data.split import Split
from setfeat_tf.modeling.encoder import SetEncoder
from setfeat_tf.modeling.preprocessing import Preprocessing
from setfeat_tf.training.phases import TrainingPhase

_MAX_STORED_SIZE = 2048


@dataclasses.dataclass(frozen=True)
class DecodedImages:
    """The cached images of a run.

    Attributes:
        validation: The validation split, resized for the test view.
        test: The test split, likewise.
        train_by_phase: The training split at the size that each phase's augmentation reads, by phase name.
        checksums: The digests of these images and their labels. The keys are stored in `run.json`.
    """

    validation: np.ndarray
    test: np.ndarray
    train_by_phase: dict[str, np.ndarray]
    checksums: dict[str, str]


def resolve_settings(config: TrainConfig, encoder: SetEncoder, train_split: Split, replica_count: int) -> TrainConfig:
    """Returns `config` with values for the settings that depend on the backbone, the data or the hardware."""
    preprocessing = encoder.preprocessing
    augmentation = config.augmentation
    augment = augmentation.augment
    if augment is None:
        has_photo_settings = any(
            getattr(augmentation, name) != getattr(AugmentationConfig, name) for name in PHOTO_SETTINGS
        )
        augment = "none" if config.model.freeze_backbone and not has_photo_settings else "photo"
    stored_size = augmentation.stored_size
    if stored_size is None and augment == "photo":
        stored_size = choose_stored_size(
            measure_source_size(train_split),
            preprocessing.image_size,
            augmentation.min_crop_area,
            len(train_split.labels),
        )
    return config.replace_settings(
        mappers="-".join(map(str, encoder.layout)),
        image_size=preprocessing.image_size,
        pixel_mean=preprocessing.pixel_mean,
        pixel_std=preprocessing.pixel_std,
        channel_order=preprocessing.channel_order,
        augment=augment,
        stored_size=stored_size,
        episodes_per_step=config.episodic.episodes_per_step or replica_count,
    )


def choose_stored_size(source_size: int, image_size: int, min_crop_area: float, image_count: int) -> int:
    """Returns the size at which the smallest crop needs no upsampling, within the source's size and half the cache."""
    required_size = math.ceil(image_size / math.sqrt(min_crop_area))
    max_cached_size = math.isqrt(cache.get_disk_budget() // 2 // (3 * image_count))
    return max(image_size, min(required_size, source_size, max_cached_size, _MAX_STORED_SIZE))


def decode_images(
    dataset: Dataset, phases: Sequence[TrainingPhase], preprocessing: Preprocessing, stored_size: int | None
) -> DecodedImages:
    """Decodes every split into the cache, or raises `UserError` with the names of all the unreadable images."""
    test_spec = preprocessing.resize_spec
    requests = [("val", test_spec), ("test", test_spec)]
    for phase in phases:
        is_cropped = phase.augmenter.kind == "photo"
        requests.append(("train", test_spec._replace(size=stored_size) if is_cropped and stored_size else test_spec))
    arrays = cache.load_all_pixels([(dataset.splits[name], spec) for name, spec in requests])
    checksums = {}
    for (name, spec), pixels in zip(requests, arrays):
        checksums[f"{name} images at {spec.size} pixels"] = cache.get_checksum(pixels)
        checksums[f"{name} labels"] = hashlib.sha256(dataset.splits[name].labels.data).hexdigest()[:16]
    validation, test, *train = arrays
    return DecodedImages(validation, test, {phase.name: pixels for phase, pixels in zip(phases, train)}, checksums)
