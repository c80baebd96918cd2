"""A 3x3 convolution by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016), which needs a quarter of the multiplications.

With B, G and A the transforms below, a 6x6 input tile d and a kernel g give the 4x4 output tile
A [(G g G^T) * (B d B^T)] A^T. Summed over the channels, the elementwise product is one matrix product for each of the
36 positions.
"""

import math

import numpy as np
import tensorflow as tf

_OUTPUT_TILE_SIZE = 4
_INPUT_TILE_SIZE = 6
_INTERPOLATION_POINTS = (0, 1, -1, 0.5, -2)  # And infinity. These lose less precision than 0, ±1 and ±2.


def _create_evaluation_matrix(coefficient_count: int) -> np.ndarray:
    """Returns `[6, coefficient_count]`, which evaluates a polynomial at the interpolation points."""
    finite_rows = np.vander(_INTERPOLATION_POINTS, coefficient_count, increasing=True)
    return np.vstack([finite_rows, np.eye(coefficient_count)[-1]])


# Each is a Kronecker square, which transforms both axes of a flattened tile.
_INPUT_TRANSFORM, _KERNEL_TRANSFORM, _OUTPUT_TRANSFORM = (
    np.kron(matrix, matrix).astype(np.float32)
    for matrix in (
        np.linalg.inv(_create_evaluation_matrix(_INPUT_TILE_SIZE)).T,
        _create_evaluation_matrix(3),
        _create_evaluation_matrix(_OUTPUT_TILE_SIZE).T,
    )
)


@tf.custom_gradient
def convolve_3x3(inputs: tf.Tensor, kernel: tf.Tensor) -> tuple:
    """Returns `tf.nn.conv2d(inputs, kernel, 1, "SAME")` for float32 `inputs` with a static height and width."""
    height, width = inputs.shape[1:3]
    transformed_inputs = _transform_inputs(inputs)

    def compute_gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        upstream = tf.ensure_shape(upstream, [*inputs.shape[:3], kernel.shape[-1]])
        adjoint_kernel = tf.transpose(tf.reverse(kernel, [0, 1]), [0, 1, 3, 2])
        input_gradients = _compute_outputs(_transform_inputs(upstream), adjoint_kernel, height, width)
        product_gradients = _apply_transform(_OUTPUT_TRANSFORM.T, _extract_tiles(upstream, margin=0))
        transformed_gradients = tf.matmul(transformed_inputs, product_gradients, transpose_a=True)
        return input_gradients, tf.reshape(_apply_transform(_KERNEL_TRANSFORM.T, transformed_gradients), kernel.shape)

    return _compute_outputs(transformed_inputs, kernel, height, width), compute_gradients


def _transform_inputs(feature_map: tf.Tensor) -> tf.Tensor:
    return _apply_transform(_INPUT_TRANSFORM, _extract_tiles(feature_map, margin=1))


def _compute_outputs(transformed_inputs: tf.Tensor, kernel: tf.Tensor, height: int, width: int) -> tf.Tensor:
    """Returns `[B, height, width, K]` from `transformed_inputs` `[36, tiles, C]` and `kernel` `[3, 3, C, K]`."""
    products = transformed_inputs @ _apply_transform(_KERNEL_TRANSFORM, tf.reshape(kernel, [9, *kernel.shape[2:]]))
    outputs = _apply_transform(_OUTPUT_TRANSFORM, products)
    row_count, column_count = _count_tiles(height), _count_tiles(width)
    tile_rows, rows = np.divmod(np.arange(height, dtype=np.int32)[:, None], _OUTPUT_TILE_SIZE)
    tile_columns, columns = np.divmod(np.arange(width, dtype=np.int32), _OUTPUT_TILE_SIZE)
    tile_count = tf.shape(outputs)[1]
    tile_indices = tf.range(0, tile_count, row_count * column_count)[:, None, None] + (
        tile_rows * column_count + tile_columns
    )
    indices = tile_count * (rows * _OUTPUT_TILE_SIZE + columns) + tile_indices
    return tf.gather(tf.reshape(outputs, [-1, kernel.shape[-1]]), indices)


def _extract_tiles(feature_map: tf.Tensor, margin: int) -> tf.Tensor:
    """Returns each output tile of `[B, H, W, C]` with `margin` positions around it, as `[positions, tiles, C]`."""
    _, height, width, channel_count = feature_map.shape
    row_count, column_count = _count_tiles(height), _count_tiles(width)
    tile_size = _OUTPUT_TILE_SIZE + 2 * margin
    row_offsets, column_offsets, _, tile_rows, tile_columns = np.indices(
        (tile_size, tile_size, 1, row_count, column_count), np.int32
    ).reshape(5, tile_size**2, 1, -1)
    rows = tile_rows * _OUTPUT_TILE_SIZE + row_offsets - margin
    columns = tile_columns * _OUTPUT_TILE_SIZE + column_offsets - margin
    is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    positions = tf.reshape(feature_map, [-1, channel_count])
    position_count = tf.shape(positions)[0]
    image_offsets = tf.range(0, position_count, height * width)[:, None]
    # A position outside the image reads the appended row of zeros.
    indices = tf.where(is_inside, image_offsets + (rows * width + columns), position_count)
    return tf.gather(tf.concat([positions, tf.zeros([1, channel_count])], 0), tf.reshape(indices, [tile_size**2, -1]))


def _apply_transform(transform: np.ndarray, tiles: tf.Tensor) -> tf.Tensor:
    """Multiplies `transform` `[P, Q]` with the first axis of `tiles` `[Q, *, C]`."""
    products = tf.matmul(transform, tf.reshape(tiles, [transform.shape[1], -1]))
    return tf.reshape(products, [len(transform), -1, tiles.shape[-1]])


def _count_tiles(size: int) -> int:
    return math.ceil(size / _OUTPUT_TILE_SIZE)
