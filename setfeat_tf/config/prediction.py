"""Settings of enrollment and prediction."""

import dataclasses
from pathlib import Path

from setfeat_tf.config.data import LabelFileConfig
from setfeat_tf.config.settings import Settings, setting
from setfeat_tf.errors import UserError

DEFAULT_MODEL = "dinov2-small"


@dataclasses.dataclass(frozen=True)
class EnrollConfig(Settings):
    """A model and the classes to enroll."""

    model: str | None = setting(
        None,
        "A model name (dinov2-small, dinov2-small-fast, dinov2-base, setfeat4-mini, setfeat4-cub), a run directory, a "
        "directory of DINOv2 files, a model file or a .keras file. "
        f"Default: the model that made `gallery`, or {DEFAULT_MODEL}.",
        on_repeat="reject",
    )
    support: Path | None = setting(
        None, "The examples: a directory with a subdirectory for each class, or a label file.", on_repeat="reject"
    )
    gallery: Path | None = setting(None, "A saved gallery. `support` adds to it.", on_repeat="reject")
    remove_classes: tuple[str, ...] = setting(
        (), "Classes to remove from `gallery`, as a row of CSV.", on_repeat="append"
    )
    remove_examples: tuple[str, ...] = setting(
        (), "Example files to remove from `gallery`, as a row of CSV.", on_repeat="append"
    )
    label_file: LabelFileConfig = dataclasses.field(default_factory=LabelFileConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.remove_classes or self.remove_examples) and not self.gallery:
            raise UserError("`remove_classes` and `remove_examples` require `gallery`.")

    def find_unused_settings(self) -> dict[str, str]:
        return {} if self.support else dict.fromkeys(LabelFileConfig.get_setting_fields(), "without `support`")


@dataclasses.dataclass(frozen=True)
class QueryConfig(Settings):
    """The contents of each prediction."""

    top_k: int = setting(1, "The number of most probable classes to report.", min_value=1)
    unknown_below: float = setting(
        0.0,
        "Report unknown below this familiarity. About this fraction of images of the enrolled classes falls below it.",
        min_value=0,
        max_value=1,
    )


@dataclasses.dataclass(frozen=True)
class PredictConfig(EnrollConfig):
    """The settings of `predict`."""

    save_gallery: Path | None = setting(None, "Save the enrolled classes to this file.")
    query: QueryConfig = dataclasses.field(default_factory=QueryConfig)
    format: str = setting("csv", "The output format.", choices=("csv", "jsonl"))
    contact_sheet: Path | None = setting(None, "Write an .html page of the queries beside their nearest examples.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.support and not self.gallery:
            raise UserError(
                "The classes are missing. Set `support` to a directory of examples, or `gallery` to a file."
            )
        if self.contact_sheet and self.contact_sheet.suffix.lower() not in (".html", ".htm"):
            raise UserError(f"`contact_sheet` must end in .html. Received: contact_sheet={self.contact_sheet}")
