"""The function that the single-file formats contain: resized pixels to probabilities and familiarity."""

import dataclasses
import json
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from setfeat_tf.artifacts.model_file import StoredModel
from setfeat_tf.enrollment.head import ClassifierHead
from setfeat_tf.modeling import tiles
from setfeat_tf.runtime import archive

METADATA_KEY = "setfeat"


@dataclasses.dataclass(frozen=True)
class PixelClassifier:
    """A model and its enrolled classes, as one graph without control flow.

    Attributes:
        stored_model: The model, in float32.
        head: The fitted classifier.
        class_names: The name of each column of the probabilities.
    """

    stored_model: StoredModel
    head: ClassifierHead
    class_names: Sequence[str]

    @property
    def input_spec(self) -> tf.TensorSpec:
        """One RGB image after the resize and before the center crop."""
        size = self.stored_model.encoder.preprocessing.resize_spec.size
        return tf.TensorSpec([1, size, size, 3], tf.uint8, "pixels")

    def __call__(self, pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        """Returns `probabilities` `[1, classes]` and `familiarity` `[1]` for `pixels`, which match `input_spec`."""
        encoder = self.stored_model.encoder
        with tiles.use_profile(tiles.UNTILED):
            sets = encoder(encoder.preprocessing.crop_center(tf.cast(pixels, tf.float32)))
        probabilities, familiarity = self.head(sets)
        return {"probabilities": probabilities, "familiarity": familiarity}

    def create_function(self) -> tf.types.experimental.PolymorphicFunction:
        """Returns this classifier as a `tf.function` with a static input shape."""
        return tf.function(lambda pixels: self(pixels), input_signature=[self.input_spec], autograph=False)

    def create_sample_pixels(self) -> np.ndarray:
        """Returns a fixed input for the verification run."""
        return np.random.default_rng(0).integers(0, 256, self.input_spec.shape, np.uint8)

    def serialize_metadata(self, quantize: str) -> str:
        """Returns the JSON that a file stores under `METADATA_KEY`."""
        metadata = {
            **archive.create_format_header("export"),
            "fingerprint": self.stored_model.fingerprint,
            "quantize": quantize,
            "class_names": list(self.class_names),
            **self.stored_model.encoder.preprocessing.resize_spec._asdict(),
        }
        return json.dumps(metadata)
