"""The layers that DINOv2 and both SigLIP towers share. Their weights start at zero, because they are always loaded."""

import dataclasses
import functools
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf


@dataclasses.dataclass(frozen=True)
class TransformerArchitecture:
    """The sizes and options of a transformer. The field names are keys in model files.

    Attributes:
        width: The channel count of each token.
        block_count: The number of transformer blocks.
        head_count: The number of attention heads in each block.
        mlp_width: The hidden size of each block's MLP.
        patch_size: The height and width of a patch, in pixels; 0 for a text tower.
        position_grid_size: The height and width of the stored position table, in patches; 0 for a text tower.
        epsilon: The epsilon of every layer normalization.
        activation: The MLP's activation, a key of `ACTIVATIONS`.
        has_layer_scale: Whether each residual branch is multiplied by a learned vector.
        selects_positions: Whether a patch of another grid takes the nearest stored position, with no interpolation.
    """

    width: int
    block_count: int
    head_count: int
    mlp_width: int
    patch_size: int
    position_grid_size: int
    epsilon: float
    activation: str = "gelu"
    has_layer_scale: bool = True
    selects_positions: bool = False


class TokenNormalization(keras.layers.LayerNormalization):
    """Float32 layer normalization over the last axis of a tensor of any rank."""

    def __init__(self, architecture: TransformerArchitecture, name: str) -> None:
        super().__init__(epsilon=architecture.epsilon, name=name, dtype="float32")
        self.build((None, architecture.width))

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        centered = tokens - tf.reduce_mean(tokens, -1, keepdims=True)
        variance = tf.reduce_mean(tf.square(centered), -1, keepdims=True)
        return centered * tf.math.rsqrt(variance + self.epsilon) * self.gamma + self.beta


class TokenDense(keras.layers.Dense):
    """A dense layer on tokens `[B, T, input_width]`."""

    def __init__(self, input_width: int, output_width: int, name: str, dtype: Any) -> None:
        super().__init__(output_width, kernel_initializer=_get_shared_zeros, name=name, dtype=dtype)
        self.build((None, None, input_width))

    def call(self, tokens: tf.Tensor) -> tf.Tensor:
        # The reshape keeps Grappler from fusing the bias: on AVX2, oneDNN's fused kernel is slower than its plain GEMM.
        products = tf.reshape(tokens, [-1, tokens.shape[-1]]) @ self.kernel
        return tf.reshape(products, [-1, tokens.shape[1], self.units]) + self.bias


class PatchEmbedding(keras.layers.Layer):
    """Converts normalized images `[B, H, W, 3]` to float32 tokens `[B, T, width]`. A class token comes first."""

    def __init__(self, architecture: TransformerArchitecture, has_class_token: bool, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        self.architecture = architecture
        width = architecture.width
        position_count = has_class_token + architecture.position_grid_size**2
        self.class_token = (
            self.add_weight((1, width), "zeros", name="class_token", autocast=False) if has_class_token else None
        )
        self.positions = self.add_weight((position_count, width), "zeros", name="positions", autocast=False)
        # Not Conv2D: for a batch of size 1, oneDNN takes over a second for a 14 x 14 convolution.
        self.projection = TokenDense(3 * architecture.patch_size**2, width, "projection", self.dtype_policy)
        self.built = True

    def call(self, images: tf.Tensor) -> tf.Tensor:
        patch_size = self.architecture.patch_size
        row_count, column_count = (size // patch_size for size in images.shape[1:3])
        images = images[:, : row_count * patch_size, : column_count * patch_size]
        patches = tf.transpose(tf.reshape(images, [-1, patch_size, column_count, 3 * patch_size]), [0, 2, 1, 3])
        patches = tf.reshape(patches, [-1, row_count * column_count, 3 * patch_size**2])
        tokens = tf.cast(self.projection(patches), tf.float32)
        positions = self._resize_positions(row_count, column_count)
        if self.class_token is None:
            return tokens + positions
        offsets = tf.concat([self.class_token + self.positions[:1], positions], 0)
        return tf.pad(tokens, [[0, 0], [1, 0], [0, 0]]) + offsets

    def _resize_positions(self, row_count: int, column_count: int) -> tf.Tensor:
        grid_size = self.architecture.position_grid_size
        table = self.positions[-(grid_size**2) :]
        if self.architecture.selects_positions:
            rows, columns = (
                (2 * np.arange(count) + 1) * grid_size // (2 * count) for count in (row_count, column_count)
            )
            return tf.gather(table, (rows[:, None] * grid_size + columns).ravel().astype(np.int32))
        grid = tf.reshape(table, [1, grid_size, grid_size, -1])
        return tf.reshape(resize_bicubic(grid, row_count, column_count), [-1, self.architecture.width])


class _AttentionLayer(keras.layers.Layer):
    """The weights and the steps that a transformer block and attention pooling share."""

    def __init__(self, architecture: TransformerArchitecture, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        self.architecture = architecture
        self.width = architecture.width
        self.head_count = architecture.head_count
        self.head_dim = architecture.width // architecture.head_count

    def _create_projections(self) -> None:
        width, mlp_width = self.width, self.architecture.mlp_width
        self.query = TokenDense(width, width, "query", self.dtype_policy)
        self.key = TokenDense(width, width, "key", self.dtype_policy)
        self.value = TokenDense(width, width, "value", self.dtype_policy)
        self.attention_output = TokenDense(width, width, "attention_output", self.dtype_policy)
        self.mlp_norm = TokenNormalization(self.architecture, name="mlp_norm")
        self.mlp_hidden = TokenDense(width, mlp_width, "mlp_hidden", self.dtype_policy)
        self.mlp_output = TokenDense(mlp_width, width, "mlp_output", self.dtype_policy)

    def _compute_queries(self, tokens: tf.Tensor) -> tf.Tensor:
        return self.query(tokens) * (1 / math.sqrt(self.head_dim))

    def _attend_with_one_query(self, query_token: tf.Tensor, tokens: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the values `[B, 1, width]` that `query_token` `[B, 1, width]` reads, and its weights `[B, heads, T]`.

        With one query, the key projection moves to the query and the value projection follows the attention weights,
        so none of `tokens` is projected.
        """
        head_shape = [-1, self.head_count, self.head_dim]
        tokens = tf.cast(tokens, self.compute_dtype)
        query = tf.reshape(self._compute_queries(query_token), head_shape)
        key_kernel = tf.reshape(tf.cast(self.key.kernel, self.compute_dtype), head_shape)
        value_kernel = tf.reshape(tf.cast(self.value.kernel, self.compute_dtype), head_shape)
        scores = tf.matmul(tf.einsum("bhd,chd->bhc", query, key_kernel), tokens, transpose_b=True)
        key_bias = tf.reshape(tf.cast(self.key.bias, self.compute_dtype), head_shape)
        attention_weights = tf.nn.softmax(scores + tf.reduce_sum(query * key_bias, -1, keepdims=True))
        attended = tf.einsum("bhc,chd->bhd", attention_weights @ tokens, value_kernel)
        attended = tf.reshape(attended, [-1, 1, self.width]) + tf.cast(self.value.bias, self.compute_dtype)
        return attended, attention_weights

    def _apply_mlp(self, tokens: tf.Tensor) -> tf.Tensor:
        hidden = ACTIVATIONS[self.architecture.activation](self.mlp_hidden(self.mlp_norm(tokens)))
        return tf.cast(self.mlp_output(hidden), tf.float32)


class TransformerBlock(_AttentionLayer):
    """Self-attention and an MLP on float32 tokens `[B, T, width]`, each with pre-normalization and a residual.

    A call with `token_index` returns only that token, `[B, 1, width]`, and its attention weights, `[B, heads, T]`, at a
    small fraction of the cost.
    """

    def __init__(self, architecture: TransformerArchitecture, **kwargs: Any) -> None:
        super().__init__(architecture, **kwargs)
        self.attention_scale = self._create_layer_scale("attention_scale")
        self.mlp_scale = self._create_layer_scale("mlp_scale")
        self.attention_norm = TokenNormalization(architecture, name="attention_norm")
        self._create_projections()
        self.built = True

    def call(self, tokens: tf.Tensor, token_index: int | None = None) -> Any:
        normalized = self.attention_norm(tokens)
        if token_index is not None:
            selected = slice(token_index, token_index + 1)
            attended, attention_weights = self._attend_with_one_query(normalized[:, selected], normalized)
            return self._apply_residuals(tokens[:, selected], attended), attention_weights
        head_shape = [-1, tokens.shape[1], self.head_count, self.head_dim]
        queries = tf.transpose(tf.reshape(self._compute_queries(normalized), head_shape), [0, 2, 1, 3])
        keys = tf.transpose(tf.reshape(self.key(normalized), head_shape), [0, 2, 3, 1])
        values = tf.transpose(tf.reshape(self.value(normalized), head_shape), [0, 2, 1, 3])
        attended = tf.transpose(tf.nn.softmax(queries @ keys) @ values, [0, 2, 1, 3])
        return self._apply_residuals(tokens, tf.reshape(attended, [-1, tokens.shape[1], self.width]))

    def _create_layer_scale(self, name: str) -> keras.Variable | None:
        if not self.architecture.has_layer_scale:
            return None
        return self.add_weight((self.width,), "zeros", name=name, autocast=False)

    def _apply_residuals(self, tokens: tf.Tensor, attended: tf.Tensor) -> tf.Tensor:
        """Adds the projection of `attended`, and then the MLP's output, to `tokens`."""
        tokens += _apply_layer_scale(tf.cast(self.attention_output(attended), tf.float32), self.attention_scale)
        return tokens + _apply_layer_scale(self._apply_mlp(tokens), self.mlp_scale)


class AttentionPooling(_AttentionLayer):
    """Pools tokens `[B, T, width]` with a learned query, and then applies an MLP.

    A call returns the float32 result, `[B, 1, width]`, and the attention weights, `[B, heads, T]`.
    """

    def __init__(self, architecture: TransformerArchitecture, **kwargs: Any) -> None:
        super().__init__(architecture, **kwargs)
        self.probe = self.add_weight((1, self.width), "zeros", name="probe", autocast=False)
        self._create_projections()
        self.built = True

    def call(self, tokens: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        attended, attention_weights = self._attend_with_one_query(tf.zeros_like(tokens[:, :1]) + self.probe, tokens)
        pooled = tf.cast(self.attention_output(attended), tf.float32)
        return pooled + self._apply_mlp(pooled), attention_weights


@functools.cache
def _get_shared_zeros(shape: tuple[int, ...], dtype: str) -> tf.Tensor:
    """Initializes a kernel without allocating it: a variable shares this tensor's memory until it is assigned."""
    with tf.init_scope():
        return tf.zeros(shape, dtype)


def _apply_layer_scale(values: tf.Tensor, scale: keras.Variable | None) -> tf.Tensor:
    return values if scale is None else values * scale


def _compute_gelu(values: tf.Tensor) -> tf.Tensor:
    """Exact GELU. `tf.nn.gelu` uses erfc, which takes about twice as long as erf."""
    return 0.5 * values * (1 + tf.math.erf(values * math.sqrt(0.5)))


def _compute_tanh_gelu(values: tf.Tensor) -> tf.Tensor:
    """GELU's tanh approximation. The identity (1 + tanh(x)) / 2 = sigmoid(2x) saves two passes over `values`."""
    slope = 2 * math.sqrt(2 / math.pi)
    return values * tf.sigmoid(values * (slope + 0.044715 * slope * tf.square(values)))


# By the value of `hidden_act` in a checkpoint's config.
ACTIVATIONS = {"gelu": _compute_gelu, "gelu_pytorch_tanh": _compute_tanh_gelu}


def resize_bicubic(grids: tf.Tensor, height: int, width: int) -> tf.Tensor:
    """Resizes float32 `[B, H, W, C]` as PyTorch does, with two matrix products, which every export format has."""
    _, input_height, input_width, channel_count = grids.shape
    if (input_height, input_width) == (height, width):
        return grids
    for input_size, size in ((input_height, height), (input_width, width)):
        # Each pass resizes axis 1 and swaps it with axis 2.
        other_size = grids.shape[2]
        rows = tf.reshape(tf.transpose(grids, [0, 2, 3, 1]), [-1, input_size])
        resized = tf.reshape(rows @ _create_bicubic_matrix(input_size, size).T, [-1, other_size, channel_count, size])
        grids = tf.transpose(resized, [0, 1, 3, 2])
    return grids


def _create_bicubic_matrix(input_size: int, output_size: int) -> np.ndarray:
    """Returns PyTorch's bicubic resize as `[output_size, input_size]`. TensorFlow's has another coefficient."""
    coefficient = -0.75
    centers = (np.arange(output_size)[:, None] + 0.5) * input_size / output_size - 0.5
    taps = np.floor(centers).astype(int) + np.arange(-1, 3)
    distances = np.abs(centers - taps)
    inner_weights = ((coefficient + 2) * distances - (coefficient + 3)) * distances**2 + 1
    outer_weights = coefficient * (((distances - 5) * distances + 8) * distances - 4)
    matrix = np.zeros((output_size, input_size))
    indices = (np.arange(output_size)[:, None], np.clip(taps, 0, input_size - 1))
    np.add.at(matrix, indices, np.where(distances <= 1, inner_weights, outer_weights))
    return matrix.astype(np.float32)
