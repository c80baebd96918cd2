"""Runs all the transformer blocks of a network through one function, which takes their weights as arguments.

The block is then traced and compiled once instead of twelve times. Exports and training do not use this.
"""

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator, Sequence

import keras
import tensorflow as tf

from setfeat_tf.modeling.backbones.transformer_layers import TransformerBlock

_MIN_COMPILED_WIDTH = 256  # A narrower block takes too little time to repay a compilation for each batch size.

type _BlockFunction = Callable[[tf.Tensor, Sequence[tf.Tensor]], tf.Tensor]
_functions: contextvars.ContextVar[dict[Hashable, _BlockFunction] | None] = contextvars.ContextVar(
    "block_functions", default=None
)


@contextlib.contextmanager
def share_block_functions() -> Iterator[None]:
    """Makes `apply_block` share its functions in code that is traced in this context."""
    token = _functions.set({})
    try:
        yield
    finally:
        _functions.reset(token)


def apply_block(block: TransformerBlock, tokens: tf.Tensor) -> tf.Tensor:
    """Returns `block(tokens)`."""
    functions = _functions.get()
    if functions is None:
        return block(tokens)
    key = (block.architecture, block.dtype_policy.name)
    if key not in functions:
        functions[key] = _create_block_function(block)
    return functions[key](tokens, [tf.convert_to_tensor(weight.value) for weight in block.weights])


def _create_block_function(template: TransformerBlock) -> _BlockFunction:
    def call_with_weights(tokens: tf.Tensor, weights: Sequence[tf.Tensor]) -> tf.Tensor:
        with keras.StatelessScope(list(zip(template.weights, weights, strict=True))):
            return template(tokens)

    # In bfloat16, the products stay with oneDNN, which has kernels for the processors that support that type.
    uses_xla = template.compute_dtype == "float32" and template.width >= _MIN_COMPILED_WIDTH
    return tf.function(call_with_weights, jit_compile=uses_xla or None, autograph=False)
