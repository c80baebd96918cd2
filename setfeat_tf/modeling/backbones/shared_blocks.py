"""Runs all the transformer blocks of a network through one function, which takes their weights as arguments.

The block is then traced and compiled once instead of twelve times. Exports and training do not use this.
"""

import contextvars
from collections.abc import Callable, Mapping, Sequence

import keras
import tensorflow as tf

from setfeat_tf.modeling.backbones.transformer_layers import TransformerArchitecture, TransformerBlock

_MIN_OPTIMIZED_WIDTH = 256  # A narrower block takes too little time to repay a compilation or a loss of precision.

type _TensorFunction = Callable[[tf.Tensor], tf.Tensor]
type _BlockFunction = Callable[[tf.Tensor, Sequence[tf.Tensor]], tf.Tensor]
_block_functions: contextvars.ContextVar[Mapping[TransformerArchitecture, _BlockFunction]] = contextvars.ContextVar(
    "block_functions"
)


def share_block_functions(function: _TensorFunction, model: keras.Model, allow_bfloat16: bool) -> _TensorFunction:
    """Wraps `function` so that `apply_block` shares one function among the equal blocks of `model`.

    Args:
        function: Calls `model`.
        model: Has any number of transformer blocks.
        allow_bfloat16: Whether the blocks compute in `mixed_bfloat16` instead of their own precision.
    """
    # Keras has no public way to list the sublayers of a layer. The test of the traced blocks checks this one.
    blocks = {layer.architecture: layer for layer in model._flatten_layers() if isinstance(layer, TransformerBlock)}
    block_functions = {key: _create_block_function(block, allow_bfloat16) for key, block in blocks.items()}

    def call_with_shared_blocks(inputs: tf.Tensor) -> tf.Tensor:
        with _block_functions.set(block_functions):
            return function(inputs)

    return call_with_shared_blocks


def apply_block(block: TransformerBlock, tokens: tf.Tensor) -> tf.Tensor:
    """Returns `block(tokens)`."""
    block_function = _block_functions.get({}).get(block.architecture)
    if block_function is None:
        return block(tokens)
    return block_function(tokens, [tf.convert_to_tensor(weight.value) for weight in block.weights])


def _create_block_function(template: TransformerBlock, allow_bfloat16: bool) -> _BlockFunction:
    is_optimized = template.width >= _MIN_OPTIMIZED_WIDTH
    if is_optimized and allow_bfloat16:
        template = TransformerBlock(template.architecture, dtype="mixed_bfloat16")

    def call_with_weights(tokens: tf.Tensor, weights: Sequence[tf.Tensor]) -> tf.Tensor:
        with keras.StatelessScope(list(zip(template.weights, weights, strict=True))):
            return template(tokens)

    # In bfloat16, the products stay with oneDNN, which has kernels for the processors that support that type.
    uses_xla = is_optimized and template.compute_dtype == "float32"
    return tf.function(call_with_weights, jit_compile=uses_xla or None, autograph=False)
