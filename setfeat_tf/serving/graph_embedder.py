"""Converts encoded images to sets inside a graph, in bounded memory. No image can fail the graph."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from setfeat_tf.artifacts.model_file import StoredModel
from setfeat_tf.enrollment.head import get_support_views
from setfeat_tf.images.graph_decoder import decode_images
from setfeat_tf.images.resize_spec import ResizeSpec
from setfeat_tf.serving.chunks import map_chunks

_MAX_CHUNK_PIXELS = 16 * 84 * 84


class EmbeddedImages(NamedTuple):
    """The result of embedding N files.

    Attributes:
        sets: Float32 `[N, views, M, D]`; zeros for an image with an error.
        digests: Int64 `[N]`: a hash of the pixels of the first view, which identifies duplicates.
        errors: String `[N]`: the reason why an image was not decoded, or an empty string.
    """

    sets: tf.Tensor
    digests: tf.Tensor
    errors: tf.Tensor


class GraphEmbedder:
    """The embedding functions that all signatures share, so that the encoder is traced and stored once.

    Attributes:
        embed_queries: Maps the contents of files, string `[N]`, to `EmbeddedImages` with one view.
        embed_support: The same, with the views of `get_support_views`.
    """

    def __init__(self, stored_model: StoredModel) -> None:
        self._encoder = stored_model.encoder
        image_size = self._encoder.image_size
        self._encode_pixels = tf.function(
            lambda pixels: stored_model.encoder(pixels),
            input_signature=[tf.TensorSpec([None, image_size, image_size, 3], tf.uint8)],
            autograph=False,
        )
        resize_specs = [view.resize_spec for view in get_support_views(stored_model)]
        self.embed_queries = self._create_function(resize_specs[:1])
        self.embed_support = self._create_function(resize_specs) if len(resize_specs) > 1 else self.embed_queries

    def create_output_specs(self, view_count: int) -> EmbeddedImages:
        """Returns the `tf.TensorSpec` of each field of the result."""
        return EmbeddedImages(
            sets=tf.TensorSpec([None, view_count, *self._encoder.set_shape], tf.float32),
            digests=tf.TensorSpec([None], tf.int64),
            errors=tf.TensorSpec([None], tf.string),
        )

    def _create_function(self, resize_specs: Sequence[ResizeSpec]) -> Callable[[tf.Tensor], EmbeddedImages]:
        chunk_size = max(1, _MAX_CHUNK_PIXELS // (len(resize_specs) * self._encoder.image_size**2))
        output_specs = self.create_output_specs(len(resize_specs))

        def embed_images(encoded: tf.Tensor) -> EmbeddedImages:
            return map_chunks(lambda chunk: self._embed_chunk(chunk, resize_specs), encoded, chunk_size, output_specs)

        return tf.function(embed_images, input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)

    def _embed_chunk(self, encoded: tf.Tensor, resize_specs: Sequence[ResizeSpec]) -> EmbeddedImages:
        decoded = decode_images(encoded, resize_specs)
        crops = tf.stack([self._encoder.preprocessing.crop_center(pixels) for pixels in decoded.pixels], 1)
        valid_indices = tf.where(decoded.errors == "")
        view_shape = [len(resize_specs), *self._encoder.set_shape]

        def encode_valid_images() -> tf.Tensor:
            pixels = tf.reshape(tf.gather_nd(crops, valid_indices), [-1, *crops.shape[2:]])
            return tf.reshape(self._encode_pixels(pixels), [-1, *view_shape])

        valid_sets = tf.cond(tf.size(valid_indices) > 0, encode_valid_images, lambda: tf.zeros([0, *view_shape]))
        sets = tf.scatter_nd(valid_indices, valid_sets, [tf.size(encoded, tf.int64), *view_shape])
        digests = tf.bitcast(tf.fingerprint(decoded.pixels[0]), tf.int64)
        return EmbeddedImages(sets, digests, decoded.errors)
