"""The model file: an encoder with its metric, calibration and card."""

import dataclasses
import functools
import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from setfeat_tf.errors import CorruptFileError
from setfeat_tf.modeling.calibration import Calibration
from setfeat_tf.modeling.encoder import SetEncoder, replace_precision
from setfeat_tf.modeling.metrics import SetMetric, get_metric, serialize_metric
from setfeat_tf.modeling.preprocessing import Preprocessing
from setfeat_tf.runtime.archive import Archive


@dataclasses.dataclass(frozen=True, eq=False)
class StoredModel:
    """The contents of a model file.

    Attributes:
        encoder: The encoder.
        metric: The metric that it was trained with.
        calibration: Fitted on validation episodes; `None` for a model that the trainer did not produce.
        card: How the model was made, as JSON. The trainer writes `settings`, `base_classes`, `class_split`, `terms`
            and `chosen` (the phase as `stage`, the `step` and the `validation_accuracy`). Any key may be absent.
    """

    encoder: SetEncoder
    metric: SetMetric
    calibration: Calibration | None = None
    card: dict[str, Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest that is equal for models that compute the same sets. Galleries store it."""
        preprocessing = self.encoder.preprocessing
        basic_fields = (preprocessing.image_size, preprocessing.pixel_mean, preprocessing.pixel_std)
        digest = hashlib.sha256(repr(basic_fields).encode())
        if preprocessing != Preprocessing(*basic_fields):
            digest.update(repr((preprocessing.channel_order, *preprocessing.resize_spec)).encode())
            # Untrained mappers on a pretrained backbone can have equal weights at different outputs.
            if self.encoder.layout != self.encoder.backbone.get_default_layout():
                digest.update(repr(self.encoder.layout).encode())
        for weight in self.encoder.get_weights():
            digest.update(weight.tobytes())
        return digest.hexdigest()[:16]

    def to_archive(self) -> Archive:
        """Returns the model in its stored form, which is float32."""
        header = {
            "encoder": replace_precision(self.encoder.get_config(), "float32"),
            "metric": serialize_metric(self.metric),
            "calibration": self.calibration and dataclasses.asdict(self.calibration),
            "card": self.card,
        }
        weights = {f"{index:04d}": weight for index, weight in enumerate(self.encoder.get_weights())}
        return Archive("model", header, weights)

    def save(self, path: Path) -> None:
        """Writes the model file atomically."""
        self.to_archive().save(path)

    @classmethod
    def from_archive(cls, archive: Archive, precision: str = "float32", source: object = "the archive") -> StoredModel:
        """Builds the model under the current strategy.

        Args:
            archive: A model archive of any version.
            precision: The encoder's dtype policy.
            source: Names the archive in errors.

        Raises:
            CorruptFileError: If the encoder cannot be built.
            UserError: If the metric is a subclass that has not been imported.
        """
        header = archive.header
        metric = get_metric(**header["metric"])
        try:
            encoder = SetEncoder.from_config(replace_precision(header["encoder"], precision))
            encoder.set_weights(get_archive_weights(archive))
            calibration = header["calibration"] and Calibration(**header["calibration"])
        except (KeyError, TypeError, ValueError) as error:
            raise CorruptFileError(f"{source} describes a model that cannot be built: {str(error)[:300]}") from error
        return cls(encoder, metric, calibration, header["card"])


def get_archive_weights(archive: Archive) -> list[np.ndarray]:
    """Returns the weights in a model archive, in the encoder's order."""
    return [archive.arrays[f"{index:04d}"] for index in range(len(archive.arrays))]
