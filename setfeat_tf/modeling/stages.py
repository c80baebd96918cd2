"""The stages of the built-in backbones. Each halves the height and width of its input, rounding down."""

from typing import Any

import keras
import tensorflow as tf

from setfeat_tf.modeling.convolution import ConvNorm
from setfeat_tf.modeling.registry import Shape, register_serializable

_NEGATIVE_SLOPE = 0.1


class _Stage(keras.layers.Layer):
    def __init__(self, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.width = width

    def compute_output_shape(self, shape: Shape) -> Shape:
        return (shape[0], *(size and size // 2 for size in shape[1:3]), self.width)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "width": self.width}

    def _build_convolution(self, name: str, shape: Shape, kernel_size: int = 3, use_bias: bool = False) -> ConvNorm:
        layer = ConvNorm(self.width, kernel_size, use_bias=use_bias, name=name, dtype=self.dtype_policy)
        layer.build(shape)
        return layer


@register_serializable
class PlainStage(_Stage):
    """A 3x3 convolution, batch normalization, ReLU and 2x2 max pooling.

    Args:
        width: The output channel count.

    Example:
        >>> PlainStage(8)(tf.zeros([2, 20, 20, 3])).shape
        TensorShape([2, 10, 10, 8])
    """

    def build(self, shape: Shape) -> None:
        self.conv1 = self._build_convolution("conv1", shape, use_bias=True)

    def call(self, feature_map: tf.Tensor, training: bool = False) -> tf.Tensor:
        return tf.nn.relu(_apply_max_pooling(self.conv1(feature_map, training=training)))


@register_serializable
class ResidualStage(_Stage):
    """A ResNet-12 block and 2x2 max pooling.

    Args:
        width: The output channel count.

    Example:
        >>> ResidualStage(8)(tf.zeros([2, 20, 20, 3])).shape
        TensorShape([2, 10, 10, 8])
    """

    def build(self, shape: Shape) -> None:
        self.conv1 = self._build_convolution("conv1", shape)
        self.conv2 = self._build_convolution("conv2", (*shape[:-1], self.width))
        self.conv3 = self._build_convolution("conv3", (*shape[:-1], self.width))
        self.skip = self._build_convolution("skip", shape, kernel_size=1)

    def call(self, feature_map: tf.Tensor, training: bool = False) -> tf.Tensor:
        hidden = tf.nn.leaky_relu(self.conv1(feature_map, training=training), _NEGATIVE_SLOPE)
        hidden = tf.nn.leaky_relu(self.conv2(hidden, training=training), _NEGATIVE_SLOPE)
        hidden = self.conv3(hidden, training=training) + self.skip(feature_map, training=training)
        return tf.nn.leaky_relu(_apply_max_pooling(hidden), _NEGATIVE_SLOPE)


def _apply_max_pooling(feature_map: tf.Tensor) -> tf.Tensor:
    """Applies 2x2 max pooling. It commutes with a monotonic activation, which then processes fewer values."""
    return tf.nn.max_pool2d(feature_map, 2, 2, "VALID")
