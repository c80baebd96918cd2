"""Tabulates the rejection rates of known and unknown images at each value of `unknown_below`."""

from typing import TYPE_CHECKING

import numpy as np

from setfeat_tf.prediction.reports.markup import Markup, render, render_table
from setfeat_tf.prediction.score_result import Score

if TYPE_CHECKING:
    from setfeat_tf.prediction.classifier import Classifier

THRESHOLDS = (0.0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5)
_MAX_FOLDS = 5
_MAX_REFITTED_EXAMPLES = 5000  # The sum over folds; a larger gallery gets one fold.


def render_rejection_table(score: Score) -> Markup:
    """Returns the table and its explanation."""
    familiarity = np.array([image.familiarity for image in score.images])
    is_correct = np.array([image.is_correct for image in score.images])
    if score.unknown_class_images:
        unknown_familiarity = np.array([image.familiarity for image in score.unknown_class_images])
        origin = f"uses the {len(unknown_familiarity):,} test images whose class is not enrolled"
    else:
        unknown_familiarity = compute_held_out_class_familiarity(score.classifier)
        origin = "is estimated by removing some of the classes and classifying their examples"
    rows = []
    for threshold in THRESHOLDS:
        is_rejected = familiarity < threshold
        masks = (is_rejected, is_correct[~is_rejected], is_rejected[~is_correct], unknown_familiarity < threshold)
        rows.append([render(t"<td>{threshold:g}</td>"), *map(_render_percentage, masks)])
    headings = (
        "--unknown_below",
        "Known images rejected",
        "Accuracy on the rest",
        "Errors rejected",
        "Images of other classes rejected",
    )
    return render(
        t"<p>With <code>--unknown_below</code>, <code>predict</code> rejects an image of lower familiarity as unknown. "
        t'The last column {origin}.</p><div class="scroll">{render_table(headings, rows)}</div>'
    )


def compute_held_out_class_familiarity(classifier: Classifier) -> np.ndarray:
    """Returns the familiarity of examples to classifiers that lack their class. It is empty for a single class."""
    gallery = classifier.gallery
    if len(gallery.class_names) < 2:
        return np.zeros(0)
    stride = min(_MAX_FOLDS, len(gallery.class_names))
    fold_count = min(stride, max(1, _MAX_REFITTED_EXAMPLES // len(gallery.examples)))
    familiarity = []
    for fold in range(fold_count):
        held_out_sets = gallery.sets[gallery.class_indices % stride == fold, 0][: _MAX_REFITTED_EXAMPLES // _MAX_FOLDS]
        _, fold_familiarity = classifier.remove(gallery.class_names[fold::stride]).classify_sets(held_out_sets)
        familiarity.append(fold_familiarity)
    return np.concatenate(familiarity)


def _render_percentage(mask: np.ndarray) -> Markup:
    return render(t"<td>{mask.mean():.1%}</td>") if len(mask) else Markup("<td>&ndash;</td>")
