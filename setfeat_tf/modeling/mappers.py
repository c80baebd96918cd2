"""Mappers: self-attention heads that each turn a feature map into one vector of the set."""

import math
from typing import Any

import keras
import tensorflow as tf

from setfeat_tf.modeling import attention, tiles
from setfeat_tf.modeling.convolution import EPSILON, ConvNorm
from setfeat_tf.modeling.registry import Shape, register_serializable


class BaseMappers(keras.layers.MultiHeadAttention):
    """Keras's attention projections, with one head for each mapper and no output projection.

    The scores (Z Wq)(Z Wk)^T are computed as (Z Wq Wk^T) Z^T, and Wv is applied after the attention weights. Every
    head then attends to the same unprojected patches, so the heads are just more rows of queries.
    """

    def __init__(self, count: int, dim: int, **kwargs: Any) -> None:
        super().__init__(num_heads=count, key_dim=dim, use_bias=False, **kwargs)
        self.supports_masking = False

    def build(self, shape: Shape) -> None:
        # The range of the authors' dense layers; Keras's default counts the heads in the fan-in. The attribute is
        # private in Keras, and the input width is unknown before `build`. A test checks the resulting range.
        limit = 1 / math.sqrt(shape[-1] or 1)
        self._kernel_initializer = keras.initializers.RandomUniform(-limit, limit)
        patch_shape = (shape[0], None, shape[-1])
        super().build(patch_shape, patch_shape)

    def _make_output_dense(self, *_: Any) -> keras.layers.Layer:
        # Overrides a private Keras method, to remove the output projection. The parameter count tests check it.
        return keras.layers.Identity(name="unmixed", dtype=self.dtype_policy)

    def compute_output_shape(self, shape: Shape) -> Shape:
        return (shape[0], self.num_heads, self.key_dim)

    def compute_output_spec(self, features: Any, return_attention: bool = False, **_: Any) -> Any:
        sets = keras.KerasTensor(self.compute_output_shape(features.shape))
        if return_attention:
            return sets, keras.KerasTensor((*sets.shape[:2], None, None), self.compute_dtype)
        return sets

    def get_config(self) -> dict[str, Any]:
        return {**keras.layers.Layer.get_config(self), "count": self.num_heads, "dim": self.key_dim}

    def _compute_queries(self, patches: tf.Tensor) -> tf.Tensor:
        """Projects `[B, P, C]` to `[B, P * heads, C]`, for a product with unprojected keys."""
        _, patch_count, channel_count = patches.shape
        kernel = tf.einsum("chd,khd->chk", self.query_dense.kernel, self.key_dense.kernel) / math.sqrt(self.key_dim)
        kernel = tf.reshape(tf.cast(kernel, patches.dtype), [channel_count, -1])
        queries = tf.reshape(patches, [-1, channel_count]) @ kernel
        return tf.reshape(queries, [-1, patch_count * self.num_heads, channel_count])

    def _compute_head_weights(self, queries: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
        """Returns the attention weights, `[B, heads, P, S]`."""
        shape = [-1, queries.shape[1] // self.num_heads, self.num_heads, keys.shape[1]]
        return tf.transpose(tf.reshape(tiles.compute_attention_weights(queries, keys), shape), [0, 2, 1, 3])


@register_serializable
class LinearMappers(BaseMappers):
    """Mappers with dense projections, from a feature map `[B, H, W, C]` or tokens `[B, P, C]` to `[B, count, dim]`.

    A call with `return_attention=True` also returns the attention weights, `[B, count, P, P]`. A call with
    `patch_limit` attends over a regular grid of at most that many positions, which makes training cheaper.

    Args:
        count: The number of mappers.
        dim: The size of each vector.

    Example:
        >>> LinearMappers(count=3, dim=16)(tf.zeros([2, 5, 5, 8])).shape
        TensorShape([2, 3, 16])
    """

    def build(self, shape: Shape) -> None:
        super().build(shape)
        self.norm = keras.layers.LayerNormalization(epsilon=EPSILON, name="norm", dtype="float32")
        self.norm.build(self.compute_output_shape(shape))

    def call(
        self,
        features: tf.Tensor,
        training: bool = False,
        return_attention: bool = False,
        patch_limit: int | None = None,
    ) -> Any:
        patches = _extract_patches(features, patch_limit)
        queries = self._compute_queries(patches)
        # The mean over patches of A Z Wv is (the mean row of A) Z Wv.
        pooled = attention.compute_mean_attention(queries, patches, self.num_heads, bool(training)) @ patches
        sets = self.norm(tf.einsum("bhc,chd->bhd", pooled, self.value_dense.kernel))
        return (sets, self._compute_head_weights(queries, patches)) if return_attention else sets

    def initialize_as_mean_pooling(self, attenuate: bool) -> None:
        """Makes every mapper compute the mean patch; with `attenuate`, scaled down around a constant vector."""
        channel_count, head_count, dim = self.value_dense.kernel.shape
        self.query_dense.kernel.assign(tf.zeros([channel_count, head_count, dim]))
        self.value_dense.kernel.assign(tf.tile(tf.eye(channel_count, dim)[:, None], [1, head_count, 1]))
        if attenuate:
            self.norm.gamma.assign(tf.fill([dim], 0.1))
            self.norm.beta.assign(tf.ones([dim]))


@register_serializable
class ConvolutionalMappers(BaseMappers):
    """As `LinearMappers`, with depthwise convolutions before the projections and layer normalization on each patch.

    The input is a feature map. Keys and values have stride 2.

    Args:
        count: The number of mappers.
        dim: The size of each vector.
        residual: Whether the input is added to each attended patch.

    Example:
        >>> ConvolutionalMappers(count=2, dim=16, residual=True)(tf.zeros([2, 6, 6, 8])).shape
        TensorShape([2, 2, 16])
    """

    def __init__(self, count: int, dim: int, residual: bool = False, **kwargs: Any) -> None:
        super().__init__(count, dim, **kwargs)
        self.residual = residual

    def build(self, shape: Shape) -> None:
        super().build(shape)
        self.query_mix = ConvNorm(None, 3, name="query_mix", dtype=self.dtype_policy)
        self.key_mix = ConvNorm(None, 3, stride=2, name="key_mix", dtype=self.dtype_policy)
        needs_projection = self.residual and shape[-1] != self.key_dim
        self.skip = ConvNorm(self.key_dim, 1, name="skip", dtype=self.dtype_policy) if needs_projection else None
        for layer in filter(None, (self.query_mix, self.key_mix, self.skip)):
            layer.build(shape)
        self.gamma = self.add_weight((self.num_heads, self.key_dim), "ones", name="gamma", autocast=False)
        self.beta = self.add_weight((self.num_heads, self.key_dim), "zeros", name="beta", autocast=False)

    def call(
        self,
        features: tf.Tensor,
        training: bool = False,
        return_attention: bool = False,
        patch_limit: int | None = None,
    ) -> Any:
        queries = self._compute_queries(_extract_patches(self.query_mix(features, training=training), patch_limit))
        keys = _extract_patches(self.key_mix(features, training=training), patch_limit)
        attended = attention.attend_to_keys(queries, keys, bool(training))
        attended = tf.reshape(attended, [-1, queries.shape[1] // self.num_heads, self.num_heads, keys.shape[2]])
        # Layer normalization subtracts each patch's mean. That is linear, so Wv is centered instead of the patches.
        patches = tf.einsum("bphc,chd->hbpd", attended, _subtract_mean(tf.convert_to_tensor(self.value_dense.kernel)))
        if self.residual:
            shortcut = self.skip(features, training=training) if self.skip else features
            patches += _subtract_mean(_extract_patches(shortcut, patch_limit))
        patches = tf.cast(patches, tf.float32)
        std = tf.sqrt(tf.maximum(tf.reduce_mean(tf.square(patches), -1), 1e-20))
        pooled = tf.einsum("hbp,hbpd->bhd", 1 / (std + EPSILON), patches) / patches.shape[2]
        sets = pooled * self.gamma + self.beta
        return (sets, self._compute_head_weights(queries, keys)) if return_attention else sets

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "residual": self.residual}


def _extract_patches(features: tf.Tensor, patch_limit: int | None) -> tf.Tensor:
    """Returns `[B, P, C]` from a feature map or tokens, subsampled to at most `patch_limit` positions."""
    if None in features.shape[1:]:
        raise ValueError(f"Mapper inputs must have static sizes after the batch axis. Received: shape={features.shape}")
    if features.shape.rank == 3:
        return features[:, :: math.ceil(features.shape[1] / patch_limit)] if patch_limit else features
    stride = math.ceil(max(features.shape[1:3]) / math.isqrt(patch_limit)) if patch_limit else 1
    if stride > 1:
        features = features[:, ::stride, ::stride]
    return tf.reshape(features, [-1, features.shape[1] * features.shape[2], features.shape[3]])


def _subtract_mean(values: tf.Tensor) -> tf.Tensor:
    return values - tf.reduce_mean(values, -1, keepdims=True)
