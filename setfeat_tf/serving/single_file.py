"""Writes a classifier as one LiteRT or ONNX file."""

import importlib
from pathlib import Path
from types import ModuleType

import numpy as np
import tensorflow as tf

from setfeat_tf.config.export import ExportFormatConfig
from setfeat_tf.errors import UserError
from setfeat_tf.runtime import archive, atomic_files
from setfeat_tf.serving.pixel_classifier import PixelClassifier

FILE_SUFFIXES = {"litert": ".tflite", "onnx": ".onnx"}
# Rounding changes the outputs by far less than this sum of absolute differences, and a wrong graph by far more.
_MAX_OUTPUT_DIFFERENCE = 0.02


def export_file(classifier: PixelClassifier, path: Path, config: ExportFormatConfig) -> None:
    """Converts `classifier`, compares the result with TensorFlow in the format's runtime, and writes it atomically.

    Raises:
        UserError: If the conversion fails or is wrong, or `path` cannot be written.
    """
    converter = import_converter(config.format)
    pixels = classifier.create_sample_pixels()
    with tf.device("CPU"):  # A GPU would compute in TensorFloat-32, which is less precise.
        expected_outputs = classifier.create_function()(pixels)
    try:
        content = converter.convert_classifier(classifier)
        float_outputs = converter.run_model(content, pixels)
        if config.quantize == "int8":
            content = converter.quantize_model(classifier, content)
        content = converter.add_metadata(content, classifier.serialize_metadata(config.quantize))
        final_outputs = converter.run_model(content, pixels)
    except Exception as error:  # The errors of the converters and runtimes have no narrower common base class.
        cause = " ".join(str(error).split())[-300:]
        raise UserError(f"This model cannot be converted to `format={config.format}`: {cause}") from error
    for name, expected in expected_outputs.items():
        difference = np.abs(float_outputs[name] - expected.numpy()).sum()
        if not (difference <= _MAX_OUTPUT_DIFFERENCE and np.isfinite(final_outputs[name]).all()):
            raise UserError(
                f"The converter for `format={config.format}` changed this model's {name} by {difference:.3g}, "
                "so the file is not written. Use another `format`."
            )
    with atomic_files.open_atomic(path) as file:
        file.write(content)


def import_converter(format_name: str) -> ModuleType:
    """Returns `litert_format` or `onnx_format`, or raises `UserError` if its extra is not installed."""
    try:
        return importlib.import_module(f"setfeat_tf.serving.{format_name}_format")
    except ModuleNotFoundError as error:
        raise UserError(
            f"`format={format_name}` requires {error.name}. Install the extra: pip install '.[{format_name}]'"
        ) from error


def check_replaceable(path: Path) -> None:
    """Raises `UserError` if `path` exists and is neither an earlier export nor an empty file."""
    if not path.exists():
        return
    marker = archive.create_format_header("export")["format"].encode()
    if not path.is_file() or (path.stat().st_size and marker not in path.read_bytes()):
        raise UserError(f"{path} exists and is not a setfeat-tf export, so it is not replaced.")
