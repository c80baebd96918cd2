"""Removes the XLA marks that Keras puts on grouped convolutions. TensorFlow Serving and tf2onnx reject them."""

import tensorflow as tf

_XLA_ATTRIBUTES = ("_XlaMustCompile", "_noinline")


def remove_xla_attributes(graph: tf.compat.v1.GraphDef) -> bool:
    """Turns the compiled functions of `graph` into ordinary ones, in place, and returns whether it had any."""
    functions = graph.library.function
    messages = [*graph.node, *functions, *(node for function in functions for node in function.node_def)]
    marked_messages = [message for message in messages if _XLA_ATTRIBUTES[0] in message.attr]
    for message in marked_messages:
        for name in set(_XLA_ATTRIBUTES) & set(message.attr):
            del message.attr[name]
    return bool(marked_messages)
