"""A model with enrolled classes."""

import functools
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from setfeat_tf.config.data import LabelFileConfig
from setfeat_tf.config.prediction import QueryConfig
from setfeat_tf.enrollment.gallery import ExampleKey, Gallery
from setfeat_tf.enrollment.gallery_file import GalleryFile, lock_gallery_file
from setfeat_tf.enrollment.head import ClassifierHead, SupportFit, describe_head, fit_head, restore_head
from setfeat_tf.errors import UserError
from setfeat_tf.images.sources import Images, iterate_images
from setfeat_tf.prediction import gallery_editing, gallery_storage, image_embedding, nearest_examples, scoring
from setfeat_tf.prediction.fork_guard import check_not_forked
from setfeat_tf.prediction.results import LeaveOneOut, Prediction, rank_classes
from setfeat_tf.prediction.score_result import Score

if TYPE_CHECKING:
    from setfeat_tf.prediction.model import Model


class Classifier:
    """A model with enrolled classes, from `Model.enroll` or `load_gallery`. It can be pickled.

    Its examples never change: `add` and `remove` return a new classifier, which is fitted when it is first used.

    Args:
        model: The model.
        gallery: The examples, embedded by `model`.

    Example:
        >>> black, white = np.zeros((84, 84), np.uint8), np.full((84, 84), 255, np.uint8)
        >>> classifier = setfeat_tf.load("setfeat4-mini").enroll({"night": black}).add({"day": white})
        >>> classifier.predict(white - 5)[0].label
        'day'
    """

    def __init__(self, model: Model, gallery: Gallery) -> None:
        self.model = model
        self.gallery = gallery
        self._head: ClassifierHead | None = None
        # For each file that this classifier or an ancestor loaded or saved, the examples added or removed since.
        self._edited_keys: dict[Path, frozenset[ExampleKey]] = {}

    @classmethod
    def from_file(cls, model: Model, gallery_file: GalleryFile, path: Path) -> Classifier:
        """Builds the classifier of `gallery_file`, read from `path`. Raises `UserError` if `model` did not make it."""
        if gallery_file.gallery.fingerprint != model.stored.fingerprint:
            raise UserError(
                f"{path} was enrolled with another encoder (fingerprint {gallery_file.gallery.fingerprint}, from "
                f"{gallery_file.model_source or 'an unrecorded model'}), but {model.source or 'this model'} has "
                f"fingerprint {model.stored.fingerprint}. Set `model` to that encoder, or enroll the examples again."
            )
        classifier = cls(model, gallery_file.gallery)
        classifier._edited_keys[path] = frozenset()
        if gallery_file.head_description == describe_head(model.stored):
            classifier._head = restore_head(model.stored, gallery_file.head_arrays)
        return classifier

    @property
    def class_names(self) -> tuple[str, ...]:
        """The enrolled labels, sorted."""
        return self.gallery.class_names

    @property
    def head(self) -> ClassifierHead:
        """The fitted and calibrated head. Raises `UserError` if every example has been removed."""
        check_not_forked()
        if not self.gallery.entries:
            raise UserError("A classifier needs at least one example, but every example has been removed.")
        if self._head is None:
            gallery = self.gallery
            self._head = fit_head(self.model.stored, gallery.sets, gallery.class_indices, len(self.class_names))
        return self._head

    def predict(self, images: Images, top_k: int = 1, unknown_below: float = 0.0) -> list[Prediction]:
        """Classifies images, each independently of the others.

        Args:
            images: A path, directory, encoded bytes, binary file, Pillow image or uint8 array, or an iterable of them.
            top_k: The length of `Prediction.top`.
            unknown_below: The familiarity below which `Prediction.label` is `None`.

        Returns:
            One prediction for each image.

        Raises:
            UserError: If any image is unreadable, or an argument is out of range.
        """
        return list(image_embedding.require_readable(self.stream(images, top_k, unknown_below)))

    def stream(self, images: Images, top_k: int = 1, unknown_below: float = 0.0) -> Iterator[Prediction | UserError]:
        """As `predict`, but lazily and in bounded memory. For an unreadable image it yields the error."""
        for result in self.stream_with_sets(images, top_k, unknown_below):
            yield result if isinstance(result, UserError) else result[0]

    def stream_with_sets(
        self, images: Images, top_k: int = 1, unknown_below: float = 0.0
    ) -> Iterator[tuple[Prediction, np.ndarray] | UserError]:
        """As `stream`, but pairs each prediction with the image's set `[M, D]`."""
        config = QueryConfig(top_k, unknown_below)
        decoded_images = self.model.decode_queries(iterate_images(images))
        for batch in image_embedding.embed_batches(self.model.embedder, decoded_images):
            sets = [image.sets[0] for image in batch if not isinstance(image, UserError)]
            outputs = zip(*self.classify_sets(np.reshape(sets, (-1, *self.model.encoder.set_shape))))
            for image in batch:
                if isinstance(image, UserError):
                    yield image
                    continue
                probabilities, familiarity = next(outputs)
                top = rank_classes(probabilities, self.class_names, config.top_k)
                label, probability = top[0]
                is_known = float(familiarity) >= config.unknown_below
                prediction = Prediction(image.path, label if is_known else None, probability, float(familiarity), top)
                yield prediction, image.sets[0]

    def classify_sets(self, sets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the probabilities `[Q, classes]` and the familiarity `[Q]` of `sets` from `Model.embed`."""
        probabilities, familiarity = self.head(np.asarray(sets, np.float32))
        return probabilities.numpy(), familiarity.numpy()

    def score(self, images: Any = None, labels: Any = None, **settings: Any) -> Score:
        """Measures the accuracy on labeled test images or, without them, by leave-one-out on the examples.

        Args:
            images: The test images, in any form that `Model.enroll` takes. Those that are enrolled are omitted.
            labels: One label for each image, if `images` has none.
            **settings: `path_column`, `label_column` and `image_dir`, for a label file.

        Returns:
            The score. Its `write_report` writes a web page.

        Raises:
            UserError: If an image is unreadable, or no image can be scored.
        """
        return scoring.score_classifier(self, images, labels, **settings)

    def compute_leave_one_out(self, example_indices: Iterable[int | np.integer] | None = None) -> LeaveOneOut:
        """Classifies enrolled examples, each as if it were not enrolled.

        Args:
            example_indices: Indices into `gallery.examples`. Defaults to all.

        Returns:
            The results, in ascending order of index. The only example of a class is omitted.
        """
        confidence = self.head.confidence
        indices = self._support_fit.held_out_indices.numpy()
        if example_indices is not None:
            indices = indices[np.isin(indices, np.fromiter(example_indices, np.int64))]
        held_out = self._support_fit.score_held_out(indices)
        probabilities = confidence.compute_probabilities(held_out.scores).numpy()
        return LeaveOneOut(indices, probabilities, confidence.compute_familiarity(held_out.best_scores).numpy())

    def find_nearest_examples(
        self, sets: np.ndarray, count: int, class_indices: np.ndarray | None = None
    ) -> np.ndarray:
        """Finds the examples that are most similar to queries, under the classifier's own similarity.

        Args:
            sets: The queries' sets, `[Q, M, D]`.
            count: The number of examples for each query.
            class_indices: `[Q]`, into `class_names`: the class to search for each query. Defaults to all classes.

        Returns:
            `[Q, count]` indices into `gallery.examples`, nearest first, padded with -1.
        """
        query_sets = np.asarray(sets, np.float32)
        return nearest_examples.find_nearest_examples(self.head, self.gallery, query_sets, count, class_indices)

    def add(self, support: Any, labels: Any = None, **settings: Any) -> Classifier:
        """Returns a classifier with more examples. The arguments and the errors are those of `Model.enroll`.

        An image that is already enrolled is not embedded or counted again, but its path is updated.
        """
        config = LabelFileConfig.from_settings(settings)
        added = gallery_editing.embed_support(self.model, self.gallery, support, labels, config)
        return self._create_edited(self.gallery.merge_examples(added), added.entries.keys())

    def remove(self, classes: Any = (), examples: str | os.PathLike | Iterable[str | os.PathLike] = ()) -> Classifier:
        """Removes classes and examples.

        Args:
            classes: One label or several.
            examples: One file or several: the path that an example was enrolled from, or a file with the same pixels.

        Returns:
            A classifier without them. If no example remains, it supports only `add`.

        Raises:
            UserError: If a class or an example is not enrolled.
        """
        keys = gallery_editing.find_class_keys(self.gallery, classes)
        keys |= gallery_editing.find_file_keys(self.model, self.gallery, examples)
        return self._create_edited(self.gallery.remove_examples(keys), keys)

    def save(self, path: str | os.PathLike, *, overwrite: bool | None = None) -> None:
        """Writes a gallery file, which `load_gallery` opens without embedding or fitting anything.

        If this classifier derives from one that was loaded from `path` or saved to it, its additions and removals are
        applied to the file's current examples, so concurrent updates are all kept. Another gallery is replaced.

        Args:
            path: The file, by convention with the suffix .npz.
            overwrite: If true, the file gets exactly this classifier's examples. If false, a gallery that this
                classifier does not derive from is replaced only if none of its examples would be lost.

        Raises:
            UserError: If `path` cannot be written, is a file of another kind, or is protected by `overwrite`.
        """
        path = gallery_storage.resolve_path(path)
        with lock_gallery_file(path):
            gallery = self.gallery
            if not overwrite and gallery_storage.has_contents(path):
                if path in self._edited_keys:
                    gallery = gallery_storage.merge_with_file(gallery, path, self._edited_keys[path])
                elif overwrite is not None:
                    gallery_storage.check_no_examples_lost(gallery, path)
            head = self.head if gallery is self.gallery else Classifier(self.model, gallery).head
            GalleryFile(gallery, self.model.source, describe_head(self.model.stored), head.to_arrays()).save(path)
        self._edited_keys[path] = frozenset()

    def export(self, export_dir: str | os.PathLike, **settings: Any) -> Path:
        """As `Model.export`, but the export classifies images among the enrolled classes."""
        from setfeat_tf.serving.exporter import export_model  # Deferred, as prediction must start quickly.

        return export_model(self.model.stored, export_dir, self.head, self.class_names, **settings)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_support_fit"}

    @functools.cached_property
    def _support_fit(self) -> SupportFit:
        return SupportFit(self.model.stored, self.gallery.sets, self.gallery.class_indices, len(self.class_names))

    def _create_edited(self, gallery: Gallery, edited_keys: Collection[ExampleKey]) -> Classifier:
        classifier = Classifier(self.model, gallery)
        classifier._edited_keys = {path: keys.union(edited_keys) for path, keys in self._edited_keys.items()}
        if gallery.entries.keys() == self.gallery.entries.keys():
            classifier._head = self._head
        return classifier
