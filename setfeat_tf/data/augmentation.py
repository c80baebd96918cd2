"""Augmentation of whole batches, in operations that XLA compiles.

Each image's random values are an input, so the seed determines the result on any device.
"""

import dataclasses
import math

import tensorflow as tf

RANDOM_VALUE_COUNT = 8
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_MAX_ASPECT_RATIO = 4 / 3
_MAX_ROTATION = math.radians(12)
_MAX_SHEAR = 0.15
_MAX_LOG_SCALE = 0.15
_MAX_SHIFT = 0.06


@dataclasses.dataclass(frozen=True)
class Augmenter:
    """Turns cached images into a training batch.

    Attributes:
        kind: `photo`, `drawing` or `none`.
        image_size: The size of the test view.
        min_crop_area: For photos, the smallest fraction of the area in a crop of `image_size`.
        color_jitter: For photos, the range of the color factors around 1.
        allow_flip: For photos, whether half of the crops are mirrored.
    """

    kind: str
    image_size: int
    min_crop_area: float = 1.0
    color_jitter: float = 0.0
    allow_flip: bool = True

    def __call__(self, images: tf.Tensor, random_values: tf.Tensor, size: int) -> tf.Tensor:
        """Augments a batch.

        Args:
            images: uint8 `[B, S, S, 3]`.
            random_values: Uniform in [0, 1), `[B, RANDOM_VALUE_COUNT]`.
            size: The output height and width.

        Returns:
            Float32 `[B, size, size, 3]`, from 0 to 255.
        """
        images = tf.cast(images, tf.float32)
        if self.kind == "photo":
            # A smaller crop may cover a smaller area, so that objects can be as large as they are at `image_size`.
            min_area = self.min_crop_area * (size / self.image_size) ** 2
            crops = crop_randomly(images, random_values[:, :5], size, min_area, self.allow_flip)
            return jitter_colors(crops, random_values[:, 5:], self.color_jitter)
        if self.kind == "drawing":
            return warp_randomly(images, random_values[:, :6], size, self.image_size)
        start = (images.shape[1] - self.image_size) // 2
        view = images[:, start : start + self.image_size, start : start + self.image_size]
        if size == self.image_size:
            return view
        zeros = tf.zeros_like(random_values[:, 0])
        return resample_boxes(view, zeros, zeros, zeros + 1, zeros + 1, size)


def crop_randomly(
    images: tf.Tensor, random_values: tf.Tensor, size: int, min_area: float, allow_flip: bool
) -> tf.Tensor:
    """Applies a random resized crop and flip, from 5 random values for each image."""
    area, aspect, vertical_offset, horizontal_offset, flip = tf.unstack(random_values, 5, 1)
    extent = tf.sqrt(min_area + (1 - min_area) * area)
    stretch = _MAX_ASPECT_RATIO ** (aspect - 0.5)
    height = tf.minimum(extent / stretch, 1.0)
    width = tf.minimum(extent * stretch, 1.0)
    top = vertical_offset * (1 - height)
    left = horizontal_offset * (1 - width)
    is_flipped = tf.logical_and(flip >= 0.5, allow_flip)
    signed_width = tf.where(is_flipped, -width, width)
    return resample_boxes(images, top, tf.where(is_flipped, left + width, left), height, signed_width, size)


def resample_boxes(
    images: tf.Tensor, top: tf.Tensor, left: tf.Tensor, height: tf.Tensor, width: tf.Tensor, size: int
) -> tf.Tensor:
    """Resizes one box of each image to `size`, with an antialiased bilinear filter, as two matrix products.

    The box coordinates are `[B]`, as fractions of the image. A negative `width` mirrors the box.
    """
    _, source_height, source_width, _ = images.shape
    row_weights = _compute_filter_weights(top, height, source_height, size)
    column_weights = _compute_filter_weights(left, width, source_width, size)
    rows = row_weights @ tf.reshape(images, [-1, source_height, source_width * 3])
    return tf.einsum("bxw,bywc->byxc", column_weights, tf.reshape(rows, [-1, size, source_width, 3]))


def jitter_colors(images: tf.Tensor, random_values: tf.Tensor, jitter: float) -> tf.Tensor:
    """Scales brightness, contrast and saturation by up to `jitter`, from 3 random values for each image."""
    factors = 1 + jitter * (2 * random_values[:, :, None, None, None] - 1)
    brightness, contrast, saturation = tf.unstack(factors, 3, 1)
    gray = tf.reduce_sum(images * _LUMA_WEIGHTS, -1, keepdims=True)
    mean_gray = tf.reduce_mean(gray, [1, 2], keepdims=True)
    offset = brightness * (contrast * (1 - saturation) * gray + (1 - contrast) * mean_gray)
    return tf.clip_by_value(brightness * contrast * saturation * images + offset, 0, 255)


def warp_randomly(images: tf.Tensor, random_values: tf.Tensor, size: int, image_size: int) -> tf.Tensor:
    """Rotates, shears, scales and shifts the test view slightly, from 6 random values for each image."""
    parameters = tf.unstack(2 * random_values[:, :, None, None] - 1, 6, 1)
    rotation, shear, log_scale_x, log_scale_y, shift_x, shift_y = parameters
    angle = rotation * _MAX_ROTATION
    grid = (tf.range(size, dtype=tf.float32) - (size - 1) / 2) * (image_size / size)
    x = grid[None, :] * tf.exp(_MAX_LOG_SCALE * log_scale_x)
    y = grid[:, None] * tf.exp(_MAX_LOG_SCALE * log_scale_y)
    center = (images.shape[1] - 1) / 2
    columns = center + _MAX_SHIFT * image_size * shift_x + tf.cos(angle) * x + (_MAX_SHEAR * shear - tf.sin(angle)) * y
    rows = center + _MAX_SHIFT * image_size * shift_y + tf.sin(angle) * x + tf.cos(angle) * y
    return _sample_bilinear(images, rows, columns)


def _compute_filter_weights(start: tf.Tensor, extent: tf.Tensor, source_size: int, size: int) -> tf.Tensor:
    """Returns `[B, size, source_size]`: a triangle filter, widened by the reduction factor."""
    step = extent[:, None, None] * (source_size / size)
    centers = start[:, None, None] * source_size + (tf.range(size, dtype=tf.float32)[:, None] + 0.5) * step
    distances = tf.abs(tf.range(source_size, dtype=tf.float32) + 0.5 - centers)
    weights = tf.nn.relu(1 - distances / tf.maximum(tf.abs(step), 1.0))
    return weights / tf.reduce_sum(weights, -1, keepdims=True)


def _sample_bilinear(images: tf.Tensor, rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
    """Interpolates square images at coordinates `[B, H, W]`, repeating the edges."""
    source_size = images.shape[1]
    pixels = tf.reshape(images, [-1, source_size * source_size, 3])

    def gather_pixels(row_offset: int, column_offset: int) -> tf.Tensor:
        row_indices = tf.clip_by_value(tf.floor(rows) + row_offset, 0, source_size - 1)
        column_indices = tf.clip_by_value(tf.floor(columns) + column_offset, 0, source_size - 1)
        return tf.gather(pixels, tf.cast(row_indices * source_size + column_indices, tf.int32), batch_dims=1)

    row_fractions = (rows - tf.floor(rows))[..., None]
    column_fractions = (columns - tf.floor(columns))[..., None]
    upper = (1 - column_fractions) * gather_pixels(0, 0) + column_fractions * gather_pixels(0, 1)
    lower = (1 - column_fractions) * gather_pixels(1, 0) + column_fractions * gather_pixels(1, 1)
    return (1 - row_fractions) * upper + row_fractions * lower
