"""A convolution with batch normalization."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from setfeat_tf.modeling import tiles, winograd
from setfeat_tf.modeling.registry import Shape

EPSILON = 1e-5
_MOMENTUM = 0.9
# With fewer input channels, the transforms cost as much as they save. Training reuses them for the kernel's gradient.
_MIN_WINOGRAD_CHANNELS = 96
_MIN_WINOGRAD_TRAINING_CHANNELS = 48


def call_with_padded_batch(convolution_fn: Callable[[tf.Tensor], Any], inputs: tf.Tensor) -> Any:
    """Calls `convolution_fn` on `inputs`, zero-padding a batch of size 1 to size 2.

    For a batch of size 1, oneDNN selects its reference convolution, which is 400 times slower. Other runtimes get
    no padding.
    """
    batch_size = tf.shape(inputs)[0] if inputs.shape[0] is None else inputs.shape[0]
    if (isinstance(batch_size, int) and batch_size > 1) or tiles.get_profile() is not tiles.CPU:
        return convolution_fn(inputs)
    padded = tf.pad(inputs, [[0, tf.cast(tf.equal(batch_size, 1), tf.int32)], [0, 0], [0, 0], [0, 0]])
    outputs = convolution_fn(tf.ensure_shape(padded, [None, *inputs.shape[1:]]))
    return tf.nest.map_structure(
        lambda output: tf.ensure_shape(output[:batch_size], [inputs.shape[0], *output.shape[1:]]), outputs
    )


class ConvNorm(keras.layers.Layer):
    """A convolution and batch normalization, which is folded into the kernel at inference.

    Args:
        width: The output channel count; `None` makes the convolution depthwise.
        kernel_size: The kernel's height and width. The input is padded by `kernel_size // 2` on every side.
        stride: The stride in both dimensions.
        use_bias: Whether the convolution has a bias.
    """

    def __init__(
        self, width: int | None, kernel_size: int, stride: int = 1, use_bias: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.width = width
        self.kernel_size = kernel_size
        self.stride = stride
        self.use_bias = use_bias

    def build(self, shape: Shape) -> None:
        initializer = keras.initializers.VarianceScaling(2.0 if self.width else 1.0, "fan_out", "untruncated_normal")
        kernel_shape = (self.kernel_size, self.kernel_size, shape[-1], self.width or 1)
        self.kernel = self.add_weight(kernel_shape, initializer, name="kernel")

        def add_vector(name: str, initializer: str, trainable: bool = True) -> keras.Variable:
            vector_shape = (self.width or shape[-1],)
            return self.add_weight(vector_shape, initializer, name=name, trainable=trainable, autocast=False)

        self.bias = add_vector("bias", "zeros") if self.use_bias else None
        self.gamma = add_vector("gamma", "ones")
        self.beta = add_vector("beta", "zeros")
        self.moving_mean = add_vector("moving_mean", "zeros", trainable=False)
        self.moving_variance = add_vector("moving_variance", "ones", trainable=False)

    def call(self, feature_map: tf.Tensor, training: bool = False) -> tf.Tensor:
        bias = 0.0 if self.bias is None else self.bias
        if not (training and self.trainable):
            scale = self.gamma * tf.math.rsqrt(self.moving_variance + EPSILON)
            kernel = tf.cast(self.kernel, scale.dtype) * (scale if self.width else scale[:, None])
            offset = tf.cast(self.beta + (bias - self.moving_mean) * scale, feature_map.dtype)
            if self._can_use_winograd(feature_map, _MIN_WINOGRAD_CHANNELS):
                return winograd.convolve_3x3(feature_map, kernel) + offset
            return call_with_padded_batch(
                lambda inputs: tf.nn.bias_add(self._convolve(inputs, kernel), offset), feature_map
            )
        # The batch mean cancels the bias, so it is not added, and its gradient is exactly zero.
        normalized, mean, variance, *_ = tf.raw_ops.FusedBatchNormV3(
            x=self._convolve_for_training(feature_map),
            scale=self.gamma,
            offset=self.beta + 0.0 * bias,
            mean=[],
            variance=[],
            epsilon=EPSILON,
        )
        for variable, statistic in ((self.moving_mean, mean + bias), (self.moving_variance, variance)):
            variable.assign(variable * _MOMENTUM + tf.stop_gradient(statistic) * (1 - _MOMENTUM))
        return normalized

    def _convolve_for_training(self, inputs: tf.Tensor) -> tf.Tensor:
        if self._can_use_winograd(inputs, _MIN_WINOGRAD_TRAINING_CHANNELS):
            return winograd.convolve_3x3(inputs, tf.convert_to_tensor(self.kernel))
        return self._convolve(inputs, self.kernel)

    def _can_use_winograd(self, inputs: tf.Tensor, min_channel_count: int) -> bool:
        is_3x3 = self.width is not None and self.kernel_size == 3 and self.stride == 1
        is_cpu_float32 = inputs.dtype == tf.float32 and tiles.get_profile() is tiles.CPU
        return is_3x3 and is_cpu_float32 and None not in inputs.shape[1:] and inputs.shape[-1] >= min_channel_count

    def _convolve(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        convolution_fn = tf.nn.conv2d if self.width else tf.nn.depthwise_conv2d
        kernel = tf.cast(kernel, inputs.dtype)
        strides = [1, self.stride, self.stride, 1]
        if self.stride == 1:
            return convolution_fn(inputs, kernel, strides, "SAME")
        # With a stride, TensorFlow's SAME padding is asymmetric on even sizes, unlike the authors'.
        margin = [self.kernel_size // 2] * 2
        return convolution_fn(tf.pad(inputs, [[0, 0], margin, margin, [0, 0]]), kernel, strides, "VALID")
