"""Converts a classifier to ONNX. Importing this module requires the `onnx` extra."""

import logging
import os
import tempfile
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Otherwise ONNX Runtime sends usage events over the network.

import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
import tf2onnx
from onnxruntime import quantization

from setfeat_tf.serving.pixel_classifier import METADATA_KEY, PixelClassifier
from setfeat_tf.serving.xla_attributes import remove_xla_attributes

_OPSET = 18

# tf2onnx logs a traceback for each optional optimization that it skips. The exporter verifies the result instead.
logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)


def convert_classifier(classifier: PixelClassifier) -> bytes:
    """Returns the contents of a float32 .onnx file."""
    function = classifier.create_function().get_concrete_function()
    input_names = {function.inputs[0].name: "pixels"}
    output_names = {tensor.name: name for name, tensor in zip(sorted(function.structured_outputs), function.outputs)}
    # Not `convert.from_function`, which would turn the head's captured tensors into inputs.
    frozen_graph = tf2onnx.tf_loader.from_function(function, list(input_names), list(output_names))
    if remove_xla_attributes(frozen_graph):
        with tf.Graph().as_default():  # The optimizer inlines the functions that were marked.
            frozen_graph = tf2onnx.tf_loader.tf_optimize(list(input_names), list(output_names), frozen_graph)
    model, _ = tf2onnx.convert.from_graph_def(
        frozen_graph,
        name="setfeat",
        input_names=list(input_names),
        output_names=list(output_names),
        tensors_to_rename=input_names | output_names,
        opset=_OPSET,
        custom_op_handlers={"Erfc": (_convert_erfc, [])},
    )
    return model.SerializeToString()


def quantize_model(classifier: PixelClassifier, content: bytes) -> bytes:
    """Returns the int8 version of `content`, which is the result of `convert_classifier(classifier)`."""
    model = onnx.load_from_string(content)
    quantization.quant_utils.add_pre_process_metadata(model)  # tf2onnx has already folded the constants.
    # The runtime supports per-channel scales only for a matrix, not for a stack of matrices.
    stack_names = {weight.name for weight in model.graph.initializer if len(weight.dims) > 2}
    stack_products = [
        node.name for node in model.graph.node if node.op_type == "MatMul" and node.input[1] in stack_names
    ]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "quantized.onnx")
        # Signed weights would saturate the 16-bit sums of x86 processors without VNNI.
        quantization.quantize_dynamic(
            model, path, per_channel=True, weight_type=quantization.QuantType.QUInt8, nodes_to_exclude=stack_products
        )
        return path.read_bytes()


def add_metadata(content: bytes, metadata: str) -> bytes:
    """Returns the file `content` with `metadata` stored under `METADATA_KEY`."""
    model = onnx.load_from_string(content)
    model.metadata_props.add(key=METADATA_KEY, value=metadata)
    return model.SerializeToString()


def run_model(content: bytes, pixels: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the outputs of the .onnx file `content` in ONNX Runtime."""
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, {"pixels": pixels}), strict=True))


def _convert_erfc(graph: Any, node: Any, name: str, _: list) -> None:
    """Rewrites erfc(x), which GELU uses and ONNX lacks, as 1 - erf(x)."""
    one = graph.make_const(f"{name}/one", np.ones((), np.float32))
    erf = graph.make_node("Erf", list(node.input))
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])
