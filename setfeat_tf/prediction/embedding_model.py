"""A loaded model, which turns images into sets and class names into text vectors."""

import dataclasses
import io
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from setfeat_tf.artifacts import named_models
from setfeat_tf.artifacts.cached_embedder import CachedEmbedder
from setfeat_tf.artifacts.model_file import StoredModel
from setfeat_tf.config.model_presets import MODEL_PRESETS
from setfeat_tf.enrollment.gallery import WHOLE_FRAME, Gallery
from setfeat_tf.enrollment.prompts import compute_text_vectors
from setfeat_tf.errors import UserError
from setfeat_tf.images.image_source import ImageSource
from setfeat_tf.images.sources import Images, iterate_images
from setfeat_tf.modeling.embedder import Embedder
from setfeat_tf.modeling.metrics import SetMetric, select_metric
from setfeat_tf.prediction import image_embedding
from setfeat_tf.prediction.fork_guard import check_not_forked
from setfeat_tf.prediction.image_embedding import DecodedImage, EmbeddedImage
from setfeat_tf.runtime import devices
from setfeat_tf.runtime.archive import Archive
from setfeat_tf.runtime.paths import resolve_path


class EmbeddingModel:
    """The part of `Model` that a classifier uses. `Model` documents its arguments and attributes."""

    def __init__(self, encoder: Any, metric: str | SetMetric | None = None) -> None:
        check_not_forked()
        devices.disable_tensor_float_32()
        self.stored = encoder if isinstance(encoder, StoredModel) else named_models.load_model(encoder)
        selected_metric = select_metric(self.stored.metric, metric, None, self.stored.encoder.set_shape)
        if selected_metric != self.stored.metric:
            self.stored = dataclasses.replace(self.stored, metric=selected_metric)
        self.encoder = self.stored.encoder
        self.card = self.stored.card
        self.source = _get_model_source(encoder)
        self._embedder = Embedder(self.encoder, allow_bfloat16=devices.can_predict_in_bfloat16())

    @property
    def embedder(self) -> CachedEmbedder:
        """Runs the encoder on resized images. Each access checks the weights, so use one for a whole stream."""
        check_not_forked()
        return CachedEmbedder(self.stored, self._embedder)

    def embed(self, images: Images) -> np.ndarray:
        """Computes each image's set.

        Args:
            images: A path, directory, encoded bytes, binary file, Pillow image or uint8 array, or an iterable of them.

        Returns:
            Float32 `[N, M, D]`.

        Raises:
            UserError: If any image is unreadable.
        """
        embedder = self.embedder
        queries = image_embedding.decode_queries(embedder, iterate_images(images), self.stored.resize_specs[0])
        batches = image_embedding.embed_batches(embedder, image_embedding.require_readable(queries))
        results = itertools.chain.from_iterable(batches)
        sets = [image.sets[0] for image in image_embedding.require_readable(results)]
        return np.array(sets, np.float32).reshape(-1, *self.encoder.set_shape)

    def embed_queries(self, sources: Iterable[ImageSource]) -> Iterator[list[EmbeddedImage | UserError]]:
        """Yields batches of `sources` in the view of a query, without digests."""
        embedder = self.embedder
        queries = image_embedding.decode_queries(embedder, sources, self.stored.resize_specs[0])
        return image_embedding.embed_batches(embedder, queries)

    def embed_images(
        self, sources: Iterable[ImageSource], gallery: Gallery | None = None
    ) -> Iterator[EmbeddedImage | UserError]:
        """Yields each source with its digest in `gallery`, its signature and the sets of every view; or its error."""
        return self.embed_decoded_images(self.decode_images(sources, gallery))

    def embed_decoded_images(self, images: Iterable[DecodedImage | UserError]) -> Iterator[EmbeddedImage | UserError]:
        """Yields the sets of each of `images`, in order. An error is passed through."""
        return itertools.chain.from_iterable(image_embedding.embed_batches(self.embedder, images))

    def decode_images(
        self, sources: Iterable[ImageSource], gallery: Gallery | None = None
    ) -> Iterator[DecodedImage | UserError]:
        """Yields each source in every view, with the digest that it has in `gallery`; or its error."""
        legacy_digests = gallery.images if gallery is not None and gallery.view != WHOLE_FRAME else ()
        return image_embedding.decode_images(self.embedder, sources, self.stored.resize_specs, legacy_digests)

    def compute_digests(self, sources: Iterable[ImageSource], gallery: Gallery) -> list[str | None]:
        """Returns the key that each source has or would have in `gallery.images`; `None` if it is unreadable."""
        images = self.decode_images(sources, gallery)
        return [None if isinstance(image, UserError) else image.digest for image in images]

    def embed_class_names(self, gallery: Gallery) -> Gallery:
        """Returns `gallery` with every text vector that a classifier reads. Only missing ones are computed."""
        rows = [row for row in gallery.classes.values() if row.text_vector is None]
        if not (rows and gallery.use_names and self.stored.has_text_tower):
            return gallery
        check_not_forked()
        vectors = compute_text_vectors(self.stored.embed_texts, {row.name: row.description for row in rows})
        return gallery.put_classes(row._replace(text_vector=vector.tobytes()) for row, vector in zip(rows, vectors))

    def matches_gallery(self, gallery: Gallery) -> bool:
        """Returns whether this model's encoder computed the sets of `gallery`, or nothing has."""
        return gallery.fingerprint is None or self.stored.matches_fingerprint(gallery.fingerprint)

    def select_view(self, view: str) -> Self:
        """Returns a model that shares this one's encoder, and embeds images in the `view` of a gallery."""
        if view == self.stored.view:
            return self
        model = object.__new__(type(self))
        vars(model).update(vars(self), stored=self.stored.with_view(view))
        return model

    def save(self, path: str | os.PathLike) -> None:
        """Writes a model file, which `load` and the `model` setting of every command open.

        Args:
            path: The file, by convention with the suffix .npz.

        Raises:
            UserError: If `path` cannot be written, or is a file of another kind.
        """
        resolved_path = resolve_path(path)
        if resolved_path.suffix == ".keras":
            raise UserError(f"A model file is not a Keras file, so `path` must not end in .keras. Received: {path}")
        self.stored.save(resolved_path)
        self.source = str(resolved_path)

    def export(self, export_dir: str | os.PathLike, **settings: Any) -> Path:
        """Exports the model without enrolled classes.

        Args:
            export_dir: The output directory.
            **settings: The format settings of the `export` command, such as `format`.

        Returns:
            The path of the new export.

        Raises:
            UserError: If a setting is invalid, or the directory cannot be written.
        """
        from setfeat_tf.serving.exporter import export_model  # Deferred, as prediction must start quickly.

        return export_model(self.stored, export_dir, **settings)

    def __sklearn_clone__(self) -> Self:
        """Lets the clones of an estimator share this model."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        self.stored.to_archive().write(file)
        arguments = (type(self), self.stored.metric, file.getvalue(), self.stored.view)
        return _unpickle_model, arguments, {"source": self.source}


def _get_model_source(encoder: Any) -> str | None:
    if isinstance(encoder, EmbeddingModel):
        return encoder.source
    if not isinstance(encoder, str | os.PathLike):
        return None
    return str(encoder if encoder in MODEL_PRESETS else resolve_path(encoder))


def _unpickle_model(
    model_type: type[EmbeddingModel], _metric: SetMetric, archive_bytes: bytes, view: str
) -> EmbeddingModel:
    """Rebuilds a pickled model. Unpickling `_metric` has imported its class, which the archive only names."""
    check_not_forked()
    return model_type(StoredModel.from_archive(Archive.load(io.BytesIO(archive_bytes), "model")).with_view(view))
