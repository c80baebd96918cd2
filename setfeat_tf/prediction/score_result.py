"""The measured accuracy of a classifier."""

import collections
import dataclasses
import functools
import os
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from setfeat_tf.errors import format_truncated_list
from setfeat_tf.images.image_source import ImageSource
from setfeat_tf.prediction.label_audit import SuspectExample, find_suspect_examples

if TYPE_CHECKING:
    from setfeat_tf.prediction.classifier import Classifier

LEAVE_ONE_OUT = "leave_one_out"
TEST_IMAGES = "test_images"


class ScoredImage(NamedTuple):
    """The result for one labeled image.

    Attributes:
        path: Its path, or `None` if it was not a file.
        label: Its true class.
        prediction: The most probable class.
        probability: The probability of `prediction`.
        familiarity: As in `Prediction`.
    """

    path: str | None
    label: str
    prediction: str
    probability: float
    familiarity: float

    @property
    def is_correct(self) -> bool:
        """Whether `prediction` equals `label`."""
        return self.prediction == self.label


class ImageDetail(NamedTuple):
    """A scored image, with its source and its set `[M, D]`; `example_index` is set if it is enrolled."""

    image: ScoredImage
    source: ImageSource | None
    feature_set: np.ndarray
    example_index: int | None = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Score:
    """The result of `Classifier.score`. Accuracy and recall are percentages.

    Attributes:
        classifier: The classifier that was scored.
        method: `leave_one_out` or `test_images`.
        images: The result for each image that counts toward the accuracy.
        unknown_class_images: The results for test images whose label is not enrolled.
        worst_errors: The most confident errors, in descending order of probability.
        skipped_counts: The counts of omitted images: `only_example` (of its class, under leave-one-out), `enrolled`
            (a test image that is also an example) and `duplicate` (a repeated test image).

    Example:
        >>> images = [np.full((84, 84), level, np.uint8) for level in (0, 10, 245, 255)]
        >>> score = setfeat_tf.load("setfeat4-mini").enroll(images, ["night", "night", "day", "day"]).score()
        >>> score.accuracy, score.recall
        (100.0, {'day': 100.0, 'night': 100.0})
    """

    classifier: Classifier
    method: str
    images: tuple[ScoredImage, ...]
    unknown_class_images: tuple[ScoredImage, ...]
    worst_errors: tuple[ImageDetail, ...]
    skipped_counts: dict[str, int]

    @functools.cached_property
    def confusion_counts(self) -> collections.Counter[tuple[str, str]]:
        """The image count of each (label, prediction) pair."""
        return collections.Counter((image.label, image.prediction) for image in self.images)

    @functools.cached_property
    def image_counts(self) -> dict[str, int]:
        """The image count of each class that has scored images, sorted by label."""
        return dict(sorted(collections.Counter(image.label for image in self.images).items()))

    @property
    def correct_count(self) -> int:
        """The number of correctly classified images."""
        return sum(image.is_correct for image in self.images)

    @property
    def accuracy(self) -> float:
        """The percentage of images whose most probable class is their label."""
        return 100 * self.correct_count / len(self.images)

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson interval of `accuracy`."""
        import scipy.stats  # Deferred, as prediction must start quickly.

        bounds = scipy.stats.binomtest(self.correct_count, len(self.images)).proportion_ci(method="wilson")
        return 100 * float(bounds.low), 100 * float(bounds.high)

    @property
    def recall(self) -> dict[str, float]:
        """The accuracy within each class."""
        return {label: 100 * self.confusion_counts[label, label] / count for label, count in self.image_counts.items()}

    @property
    def confused_pairs(self) -> list[tuple[str, str, int]]:
        """The (label, prediction, image count) of each kind of error, most frequent first."""
        errors = [(*pair, count) for pair, count in self.confusion_counts.items() if pair[0] != pair[1]]
        return sorted(errors, key=lambda error: (-error[2], error[:2]))

    @functools.cached_property
    def suspect_examples(self) -> list[SuspectExample]:
        """The enrolled examples that look mislabeled, most suspect first."""
        return find_suspect_examples(self.classifier)

    def to_json(self) -> dict[str, Any]:
        """Returns the summary that `score --json` prints."""
        return {
            "accuracy": self.accuracy,
            "interval": list(self.interval),
            "method": self.method,
            "image_count": len(self.images),
            "correct_count": self.correct_count,
            "class_count": len(self.classifier.class_names),
            "example_count": len(self.classifier.gallery.examples),
            "skipped_counts": self.skipped_counts,
            "unknown_classes": dict(collections.Counter(image.label for image in self.unknown_class_images)),
            "classes": [
                {"label": label, "recall": recall, "image_count": self.image_counts[label]}
                for label, recall in self.recall.items()
            ],
            "confused_pairs": [
                {"label": label, "prediction": prediction, "count": count}
                for label, prediction, count in self.confused_pairs
            ],
            "suspect_examples": [
                {"path": suspect.path, "label": suspect.label, "prediction": suspect.prediction}
                for suspect in self.suspect_examples
            ],
        }

    def write_report(self, path: str | os.PathLike) -> None:
        """Writes a self-contained web page about this score.

        Args:
            path: The file. Its name ends in .html.

        Raises:
            UserError: If `path` cannot be written, or is an existing file that setfeat-tf did not write.
        """
        from setfeat_tf.prediction.reports.score_report import write_score_report  # That module imports this one.

        write_score_report(path, self)

    def __repr__(self) -> str:
        return f"Score(accuracy={self.accuracy:.1f}, image_count={len(self.images)}, method={self.method!r})"


def describe_score(summary: dict[str, Any]) -> list[str]:
    """Returns sentences on how the result of `Score.to_json` was measured, and on the images that it omits."""
    method = "examples, by leave-one-out" if summary["method"] == LEAVE_ONE_OUT else "test images"
    sentences = [
        f"Correct: {summary['correct_count']:,} of {summary['image_count']:,} {method}. "
        f"Enrolled classes: {summary['class_count']:,}."
    ]
    reasons = {
        "only_example": "the only example of their class",
        "enrolled": "enrolled as examples",
        "duplicate": "copies of another test image",
    }
    sentences += [
        f"Images omitted because they are {reasons[reason]}: {count:,}."
        for reason, count in summary["skipped_counts"].items()
        if count
    ]
    if unknown_classes := summary["unknown_classes"]:
        sentences.append(
            f"Images omitted because their class is not enrolled: {sum(unknown_classes.values()):,} "
            f"({format_truncated_list(unknown_classes)})."
        )
    return sentences
