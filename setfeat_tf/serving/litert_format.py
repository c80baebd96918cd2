"""Converts a classifier to LiteRT. Importing this module requires the `litert` extra."""

import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.litert_model.litert_model import Model

from setfeat_tf.serving.pixel_classifier import METADATA_KEY, PixelClassifier


def convert_classifier(classifier: PixelClassifier) -> bytes:
    """Returns the contents of a float32 .tflite file that uses only built-in operators."""
    return _create_converter(classifier).convert()


def quantize_model(classifier: PixelClassifier, content: bytes) -> bytes:
    """Returns the int8 version of `content`. The converter quantizes only while it converts `classifier`."""
    converter = _create_converter(classifier)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    return converter.convert()


def add_metadata(content: bytes, metadata: str) -> bytes:
    """Returns the file `content` with `metadata` stored under `METADATA_KEY`."""
    model = Model.load_from_bytes(content)
    model.push_metadata(METADATA_KEY, metadata.encode())
    return model.serialize()


def run_model(content: bytes, pixels: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the outputs of the .tflite file `content` in the LiteRT runtime."""
    return Interpreter(model_content=content).get_signature_runner()(pixels=pixels)


def _create_converter(classifier: PixelClassifier) -> tf.lite.TFLiteConverter:
    function = classifier.create_function().get_concrete_function()
    root = tf.Module()
    root.weights = list(function.variables)
    return tf.lite.TFLiteConverter.from_concrete_functions([function], root)
