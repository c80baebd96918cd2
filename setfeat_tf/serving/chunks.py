"""Graph loops that process a batch one chunk at a time, so that memory does not grow with the batch size."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def scan_chunks(chunk_fn: Callable, inputs: Any, chunk_size: int, output_specs: Any, initial_state: Any) -> Any:
    """Calls `chunk_fn` on consecutive chunks, one at a time, and passes a state from each call to the next.

    Args:
        chunk_fn: Maps `(chunk, state)` to `(outputs, state)`. It is not called for an empty batch.
        inputs: A structure of tensors with equal sizes on axis 0, along which they are split.
        chunk_size: The maximum size of a chunk.
        output_specs: A `tf.TensorSpec` for each output, with a dynamic size on axis 0 only.
        initial_state: A structure of tensors, whose sizes on axis 0 may change between calls.

    Returns:
        The outputs, concatenated along axis 0.
    """
    chunk_count = -(-tf.shape(tf.nest.flatten(inputs)[0])[0] // chunk_size)

    def process_chunk(index: tf.Tensor, arrays: list[tf.TensorArray], state: Any) -> tuple:
        start = index * chunk_size
        chunk = tf.nest.map_structure(lambda tensor: tensor[start : start + chunk_size], inputs)
        outputs, state = chunk_fn(chunk, state)
        arrays = [array.write(index, output) for array, output in zip(arrays, tf.nest.flatten(outputs), strict=True)]
        return index + 1, arrays, state

    arrays = [
        tf.TensorArray(spec.dtype, chunk_count, element_shape=spec.shape, infer_shape=False)
        for spec in tf.nest.flatten(output_specs)
    ]
    state_shapes = tf.nest.map_structure(lambda tensor: tf.TensorShape([None, *tensor.shape[1:]]), initial_state)
    _, arrays, _ = tf.while_loop(
        lambda index, *_: index < chunk_count,
        process_chunk,
        (0, arrays, initial_state),
        shape_invariants=(tf.TensorShape([]), [tf.TensorShape(None)] * len(arrays), state_shapes),
        parallel_iterations=1,
    )
    return tf.nest.pack_sequence_as(output_specs, [array.concat() for array in arrays])


def map_chunks(chunk_fn: Callable, inputs: Any, chunk_size: int, output_specs: Any) -> Any:
    """As `scan_chunks`, without a state: `chunk_fn` maps a chunk to its outputs."""
    return scan_chunks(lambda chunk, state: (chunk_fn(chunk), state), inputs, chunk_size, output_specs, ())
