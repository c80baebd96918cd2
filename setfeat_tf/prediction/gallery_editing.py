"""Converts the arguments of `Classifier.add` and `Classifier.remove` to examples."""

import logging
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import tqdm

from setfeat_tf.config.data import LabelFileConfig
from setfeat_tf.data.labels import convert_label
from setfeat_tf.data.sources import load_labeled_images
from setfeat_tf.enrollment.gallery import Example, ExampleKey, Gallery
from setfeat_tf.errors import UserError, format_truncated_list
from setfeat_tf.prediction import image_embedding
from setfeat_tf.prediction.gallery_storage import resolve_path

if TYPE_CHECKING:
    from setfeat_tf.prediction.model import Model

logger = logging.getLogger(__name__)


def embed_support(model: Model, enrolled: Gallery, support: Any, labels: Any, config: LabelFileConfig) -> Gallery:
    """Returns the gallery of `support`. Each distinct image is embedded once, unless `enrolled` has its sets."""
    split = load_labeled_images(support, labels, config)
    sets_by_digest = {digest: sets for (_, digest), (_, sets) in enrolled.entries.items()}
    examples: list[Example] = []

    def select_new_images(images: Iterable[image_embedding.DecodedImage]) -> Iterator[image_embedding.DecodedImage]:
        queued_digests = set()
        for image, class_index in zip(images, split.labels, strict=True):
            digest = image.digest
            examples.append(
                Example(split.class_names[class_index], image.path and os.path.realpath(image.path), digest)
            )
            if digest not in sets_by_digest and digest not in queued_digests:
                queued_digests.add(digest)
                yield image

    results = image_embedding.decode_images(split.get_images(), model.support_views)
    with tqdm.tqdm(results, "enrolling", len(split.labels), leave=False, unit="image", disable=None, delay=1) as bar:
        new_images = select_new_images(image_embedding.require_readable(bar))
        for image in image_embedding.embed_readable_images(model.embedder, new_images):
            sets_by_digest[image.digest] = image.sets
    gallery = Gallery.from_examples(enrolled.fingerprint, examples, (sets_by_digest[item.digest] for item in examples))
    if duplicate_count := len(examples) - len(gallery.entries):
        logger.info("Skipped %d examples that are identical to another of their class", duplicate_count)
    return gallery


def find_class_keys(gallery: Gallery, classes: Any) -> set[ExampleKey]:
    """Returns the keys of the examples of `classes`, which is one label or several.

    Raises:
        UserError: If a class is not enrolled.
    """
    is_single_label = isinstance(classes, str | bytes) or not isinstance(classes, Iterable) or _is_scalar(classes)
    labels = [classes] if is_single_label else list(classes)
    enrolled_names = set(gallery.class_names)
    # A name that is enrolled is taken literally, because a version 1 gallery may spell it in a non-normalized form.
    names = {label if isinstance(label, str) and label in enrolled_names else convert_label(label) for label in labels}
    if unknown_names := sorted(names - enrolled_names):
        raise UserError(f"The gallery has no class named {format_truncated_list([*map(repr, unknown_names)])}.")
    return {key for key in gallery.entries if key[0] in names}


def find_file_keys(model: Model, gallery: Gallery, files: Any) -> set[ExampleKey]:
    """Returns the keys of the examples that were enrolled from `files`, which is one path or several.

    A file that is not an enrolled path is matched by its pixels, so it may be a moved example or a copy of one.

    Raises:
        UserError: If a file matches no example.
    """
    paths = {str(resolve_path(file)) for file in ([files] if isinstance(files, str | os.PathLike) else files)}
    keys = {example.key for example in gallery.examples if example.path in paths}
    other_paths = sorted(paths - {example.path for example in gallery.examples})
    enrolled_digests = {digest for _, digest in gallery.entries}
    digests = set()
    unknown_paths = []
    for path, image in zip(other_paths, model.decode_queries(other_paths), strict=True):
        if isinstance(image, UserError) or image.digest not in enrolled_digests:
            unknown_paths.append(path)
        else:
            digests.add(image.digest)
    if unknown_paths:
        raise UserError(f"The gallery has no example that matches {format_truncated_list(unknown_paths)}.")
    return keys | {example.key for example in gallery.examples if example.digest in digests}


def _is_scalar(value: Any) -> bool:
    """Returns whether `value` is an array or a tensor of rank 0."""
    return getattr(value, "shape", None) == ()
