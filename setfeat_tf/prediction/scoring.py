"""Measures a classifier's accuracy, by leave-one-out or on labeled test images."""

import collections
import heapq
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import tqdm

from setfeat_tf.config.data import LabelFileConfig
from setfeat_tf.data.sources import load_labeled_images
from setfeat_tf.data.split import Split
from setfeat_tf.errors import UserError, format_truncated_list
from setfeat_tf.images.image_source import ImageSource
from setfeat_tf.prediction import image_embedding
from setfeat_tf.prediction.label_audit import iterate_leave_one_out
from setfeat_tf.prediction.score_result import LEAVE_ONE_OUT, TEST_IMAGES, ImageDetail, Score, ScoredImage

if TYPE_CHECKING:
    from setfeat_tf.prediction.classifier import Classifier

MAX_WORST_ERRORS = 20


def score_classifier(classifier: Classifier, images: Any = None, labels: Any = None, **settings: Any) -> Score:
    """Implements `Classifier.score`."""
    config = LabelFileConfig.from_settings(settings)
    if images is not None:
        return _score_test_images(classifier, load_labeled_images(images, labels, config))
    if labels is not None or config != LabelFileConfig():
        raise UserError("`labels` and the settings of a label file require `images`.")
    return _score_leave_one_out(classifier)


def _score_leave_one_out(classifier: Classifier) -> Score:
    gallery = classifier.gallery
    if len(gallery.class_names) < 2 or gallery.counts.max() < 2:
        raise UserError(
            "Leave-one-out needs two classes, and a class with two examples. Add examples, or name labeled test "
            f"images. Received: class_count={len(gallery.class_names)}, example_count={len(gallery.examples)}"
        )
    results = []
    for batch in iterate_leave_one_out(classifier):
        for index, probabilities, familiarity in zip(*batch):
            example = gallery.examples[index]
            image = _create_scored_image(classifier, example.path, example.label, probabilities, familiarity)
            results.append(ImageDetail(image, example.path, gallery.sets[index, 0], int(index)))
    images = tuple(result.image for result in results)
    skipped_counts = {"only_example": len(gallery.examples) - len(images)}
    return Score(classifier, LEAVE_ONE_OUT, images, (), _select_worst_errors(results), skipped_counts)


def _score_test_images(classifier: Classifier, split: Split) -> Score:
    enrolled_names = set(classifier.class_names)
    if enrolled_names.isdisjoint(split.class_names):
        raise UserError(
            f"No class of the test images ({format_truncated_list(split.class_names)}) is enrolled "
            f"({format_truncated_list(classifier.class_names)})."
        )
    skipped_counts = {"enrolled": 0, "duplicate": 0}
    images: list[ScoredImage] = []
    unknown_class_images: list[ScoredImage] = []
    worst_errors: tuple[ImageDetail, ...] = ()
    for result in _classify_test_images(classifier, split, skipped_counts):
        if result.image.label in enrolled_names:
            images.append(result.image)
            worst_errors = _select_worst_errors([*worst_errors, result])
        else:
            unknown_class_images.append(result.image)
    if not images:
        raise UserError(
            "Every test image of an enrolled class is also an example, so its accuracy would be meaningless. Name "
            "other images, or none for leave-one-out."
        )
    return Score(classifier, TEST_IMAGES, tuple(images), tuple(unknown_class_images), worst_errors, skipped_counts)


def _classify_test_images(
    classifier: Classifier, split: Split, skipped_counts: dict[str, int]
) -> Iterator[ImageDetail]:
    """Yields the result for each distinct image that is not enrolled, and adds the others to `skipped_counts`."""
    sources = list(split.get_images())
    enrolled_digests = {example.digest for example in classifier.gallery.examples}
    pending: collections.deque[tuple[ImageSource, str]] = collections.deque()

    def select_images(images: Iterable[image_embedding.DecodedImage]) -> Iterator[image_embedding.DecodedImage]:
        seen_keys = set()
        for image, source, class_index in zip(images, sources, split.labels, strict=True):
            digest = image.digest
            if digest in enrolled_digests:
                skipped_counts["enrolled"] += 1
            elif (class_index, digest) in seen_keys:
                skipped_counts["duplicate"] += 1
            else:
                seen_keys.add((class_index, digest))
                pending.append((source, split.class_names[class_index]))
                yield image

    decoded_images = classifier.model.decode_queries(sources)
    with tqdm.tqdm(decoded_images, "scoring", len(sources), leave=False, unit="image", disable=None, delay=1) as bar:
        selected_images = select_images(image_embedding.require_readable(bar))
        for image in image_embedding.embed_readable_images(classifier.model.embedder, selected_images):
            source, label = pending.popleft()
            (probabilities,), (familiarity,) = classifier.classify_sets(image.sets)
            scored_image = _create_scored_image(classifier, image.path, label, probabilities, familiarity)
            yield ImageDetail(scored_image, source, image.sets[0])


def _create_scored_image(
    classifier: Classifier, path: str | None, label: str, probabilities: np.ndarray, familiarity: float
) -> ScoredImage:
    class_index = int(probabilities.argmax())
    prediction = classifier.class_names[class_index]
    return ScoredImage(path, label, prediction, float(probabilities[class_index]), float(familiarity))


def _select_worst_errors(results: Iterable[ImageDetail]) -> tuple[ImageDetail, ...]:
    errors = (result for result in results if not result.image.is_correct)
    return tuple(heapq.nlargest(MAX_WORST_ERRORS, errors, key=lambda error: error.image.probability))
