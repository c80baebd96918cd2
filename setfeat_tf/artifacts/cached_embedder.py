"""Embeds resized images through the embedding cache, so that no command computes a set twice."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from setfeat_tf.artifacts.model_file import StoredModel
from setfeat_tf.modeling.embedder import Embedder
from setfeat_tf.runtime import devices
from setfeat_tf.runtime.embedding_store import EmbeddingStore

_SAMPLED_VALUE_COUNT = 64


class CachedView(NamedTuple):
    """Stands for a resized image whose set was in the cache: `compute_pixel_digest` of it, and its set `[M, D]`."""

    pixel_digest: str
    vectors: np.ndarray


def compute_pixel_digest(view: np.ndarray | CachedView) -> str:
    """Returns the SHA-256 of a resized image, uint8 `[size, size, 3]`."""
    return view.pixel_digest if isinstance(view, CachedView) else hashlib.sha256(view.tobytes()).hexdigest()


class CachedEmbedder:
    """An `Embedder` that reads and writes the embedding cache. Create one for each stream of images.

    An entry's key has the pixels, the model's fingerprint, the precision and the kind of device. A model with a
    user's own layer class is not cached, since the class's code can change under the same fingerprint.

    Args:
        model: The model.
        embedder: An embedder of the model's encoder, with one view and no strategy. Defaults to a new one.

    Attributes:
        batch_size: That of `embedder`.
        store: The cache's storage.
    """

    def __init__(self, model: StoredModel, embedder: Embedder | None = None) -> None:
        self._embedder = embedder or Embedder(model.encoder)
        self._set_shape = model.encoder.set_shape
        self.batch_size = self._embedder.batch_size
        self.store = EmbeddingStore(is_enabled=not model.has_custom_code)
        self._key_prefix = _describe_computation(model, self._embedder) if self.store.is_enabled else ""

    def __call__(self, views: Sequence[np.ndarray | CachedView] | np.ndarray) -> np.ndarray:
        """Returns the float32 sets `[len(views), M, D]` of resized images of one size."""
        sets = np.empty((len(views), *self._set_shape), np.float32)
        missing_digests = {}
        for index, view in enumerate(views):
            digest = compute_pixel_digest(view) if self.store.is_enabled else ""
            if cached_view := view if isinstance(view, CachedView) else self.read_view(digest):
                sets[index] = cached_view.vectors
            else:
                missing_digests[index] = digest
        if missing_digests:
            sets[list(missing_digests)] = self._embedder(views, np.array(list(missing_digests)))
        for index, digest in missing_digests.items():
            self.store.write(self._key_prefix + digest, sets[index].tobytes())
        return sets

    def read_view(self, pixel_digest: str) -> CachedView | None:
        """Returns the cached view with `pixel_digest`, or `None`."""
        value = self.store.read(self._key_prefix + pixel_digest)
        if value is None:
            return None
        return CachedView(pixel_digest, np.frombuffer(value, np.float32).reshape(self._set_shape))


def _describe_computation(model: StoredModel, embedder: Embedder) -> str:
    # The fingerprint is computed once, but a user can train `model.encoder` later. A sample of its weights shows that.
    weight_sample = hashlib.sha256()
    for weight in model.encoder.weights:
        values = np.asarray(tf.convert_to_tensor(weight.value)).ravel()  # On a CPU, this copies nothing.
        weight_sample.update(values[:: len(values) // _SAMPLED_VALUE_COUNT + 1].tobytes())
    device = ("GPU", tf.config.experimental.tensor_float_32_execution_enabled()) if devices.has_gpu() else "CPU"
    precision = "bfloat16 blocks" if embedder.allow_bfloat16 else model.encoder.dtype_policy.name
    return repr(("set", model.fingerprint, weight_sample.hexdigest(), precision, device, tf.__version__))
