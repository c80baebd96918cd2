"""The named models. This module does not import TensorFlow, so that a mistyped name fails at once."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path

from setfeat_tf.errors import UserError
from setfeat_tf.runtime.paths import expand_path

DEFAULT_MODEL = "siglip2-dinov2"
LIGHT_MODEL = "dinov2-small"
OFFLINE_MODEL = "setfeat4-mini"
RUN_MODEL_NAME = "model.npz"  # The file that a run directory stands for, as a model.
CONFIG_NAME = "config.json"
WEIGHTS_NAME = "model.safetensors"
_WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "weights"


@dataclasses.dataclass(frozen=True)
class HubCheckpoint:
    """A repository on the Hugging Face Hub, at a pinned commit.

    Attributes:
        repository: Its id.
        revision: The commit.
        megabytes: The total size of the files.
        license: The SPDX identifier of the weights' license.
        checksums: The SHA-256 of each file that is downloaded, by name.
    """

    repository: str
    revision: str
    megabytes: int
    license: str
    checksums: Mapping[str, str]


@dataclasses.dataclass(frozen=True)
class ModelPreset:
    """A named model: either a model file in the package, or one or more checkpoints that read the same image.

    Attributes:
        fingerprint: The value of `StoredModel.fingerprint`, which is pinned so that the weights need not be hashed.
        legacy_fingerprint: The fingerprint in galleries and runs of format versions 1 and 2.
        model_file: The path of the shipped file. Weights that are replaced stay in the package under another name.
        checkpoints: The pretrained networks, in the order of their vectors in the set.
        image_size: The height and width of the input of `checkpoints`. Their normalization follows from `model_type`.
    """

    fingerprint: str
    legacy_fingerprint: str | None = None
    model_file: Path | None = None
    checkpoints: tuple[HubCheckpoint, ...] = ()
    image_size: int = 224


_DINOV2_SMALL = HubCheckpoint(
    repository="facebook/dinov2-small",
    revision="ed25f3a31f01632728cabb09d1542f84ab7b0056",
    megabytes=88,
    license="Apache-2.0",
    checksums={
        CONFIG_NAME: "1809f83e3bdb1609a501a610ad4a742f4fd8ae44d72ca4aa0df52d1f2ac8628d",
        WEIGHTS_NAME: "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    },
)
_DINOV2_BASE = HubCheckpoint(
    repository="facebook/dinov2-base",
    revision="f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    megabytes=346,
    license="Apache-2.0",
    checksums={
        CONFIG_NAME: "f7ff4cfa73d2f70647dbf6950541ad25d73082d54c2e7e9bded160c7656b2a70",
        WEIGHTS_NAME: "d73036b56966966d07975d696bde331762f37297e2f095de8cea0040c3aa0841",
    },
)
_SIGLIP2_BASE = HubCheckpoint(
    repository="google/siglip2-base-patch16-224",
    revision="75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    megabytes=1505,
    license="Apache-2.0",
    checksums={
        CONFIG_NAME: "fe8b5fe6d5734360678fd71c11c21e1ea3364bd8598d34295d9206335973ffd7",
        "tokenizer.model": "61a7b147390c64585d6c3543dd6fc636906c9af3865a5548f27f31aee1d4c8e2",
        WEIGHTS_NAME: "612923381c76ec5a9bed335d1c48827e3f2e506ac31b044b63b2031fadee6a0b",
    },
)

MODEL_PRESETS = {
    DEFAULT_MODEL: ModelPreset("547a8992ed2c086a", checkpoints=(_DINOV2_SMALL, _SIGLIP2_BASE)),
    "siglip2-dinov2-fast": ModelPreset("00610b0294d2338b", checkpoints=(_DINOV2_SMALL, _SIGLIP2_BASE), image_size=144),
    "siglip2-base": ModelPreset("4184b70bd3f5e762", checkpoints=(_SIGLIP2_BASE,)),
    LIGHT_MODEL: ModelPreset("c5482b6dba0ce84b", "648c9bebfa2862d0", checkpoints=(_DINOV2_SMALL,)),
    "dinov2-small-fast": ModelPreset(
        "0b3d6beb36237123", "bb1ccd53806bf79c", checkpoints=(_DINOV2_SMALL,), image_size=154
    ),
    "dinov2-base": ModelPreset("f767f2a4fc0a329a", "080a453924b6a2e9", checkpoints=(_DINOV2_BASE,)),
    OFFLINE_MODEL: ModelPreset(
        "a0873d68008d921a", "8f2e32a90bd2a3ae", _WEIGHTS_DIRECTORY / "setfeat4_mini_imagenet.npz"
    ),
    "setfeat4-cub": ModelPreset("832a599bd9a4f0d4", "30ca53de96ac9f50", _WEIGHTS_DIRECTORY / "setfeat4_cub.npz"),
    "setfeat4-cifar": ModelPreset("c0f9a76cee696ff8", model_file=_WEIGHTS_DIRECTORY / "setfeat4_cifar_fs.npz"),
}
HUB_MODEL_NAMES = tuple(name for name, preset in MODEL_PRESETS.items() if preset.checkpoints)
HUB_CHECKPOINTS = {item.repository: item for preset in MODEL_PRESETS.values() for item in preset.checkpoints}
MODEL_DESCRIPTION = (
    f"A model name ({', '.join(MODEL_PRESETS)}), a run directory, a SigLIP or DINOv2 checkpoint directory, a model "
    "file or a .keras file."
)


def find_model_by_fingerprint(fingerprint: str) -> str | None:
    """Returns the name of the preset that has `fingerprint`, in the current or the legacy form, or `None`."""
    presets = MODEL_PRESETS.items()
    return next((name for name, item in presets if fingerprint in (item.fingerprint, item.legacy_fingerprint)), None)


def validate_model_source(source: str | os.PathLike) -> None:
    """Raises `UserError` unless `source` is a preset's name, a file, a run directory or a checkpoint directory."""
    if source in MODEL_PRESETS:
        return
    path = expand_path(source)
    if not path.exists():
        raise UserError(f"{path} is not a run directory, a model file, or one of {', '.join(MODEL_PRESETS)}")
    if path.is_dir() and not any((path / name).exists() for name in (RUN_MODEL_NAME, CONFIG_NAME, WEIGHTS_NAME)):
        raise UserError(
            f"{path} has no {RUN_MODEL_NAME} or {WEIGHTS_NAME}: it is not a run directory or a checkpoint directory, "
            "or the run was never validated"
        )
