"""Classifies images from a few examples of each class. The exit status is 1 if any query was unreadable.

python -m setfeat_tf.predict --support=examples FILE_OR_DIRECTORY...
python -m setfeat_tf.predict --support=examples --save_gallery=classes.npz
python -m setfeat_tf.predict --gallery=classes.npz FILE_OR_DIRECTORY...
"""

import logging
import sys
from typing import TYPE_CHECKING

from setfeat_tf.cli import runner
from setfeat_tf.config.prediction import PredictConfig
from setfeat_tf.errors import UserError
from setfeat_tf.runtime import tensorflow_import

if TYPE_CHECKING:
    from setfeat_tf.prediction.classifier import Classifier

_OUTPUT_SETTINGS = ("top_k", "unknown_below", "format", "contact_sheet")

logger = logging.getLogger("setfeat_tf")


def main(config: PredictConfig, queries: list[str]) -> int:
    """Enrolls the classes, saves them if requested, and prints the predictions. Returns the exit status."""
    _validate_queries(config, queries)
    tensorflow_import.import_tensorflow()
    from setfeat_tf.cli.prediction_writers import UNKNOWN_LABEL, write_predictions
    from setfeat_tf.prediction import enrollment_sources, gallery_storage
    from setfeat_tf.prediction.reports.page import check_page_path
    from setfeat_tf.runtime import devices

    devices.select_device()
    if config.save_gallery:
        gallery_storage.check_destination(config.save_gallery)
    if config.contact_sheet:
        check_page_path(config.contact_sheet)
    classifier = enrollment_sources.load_classifier(config)
    assert classifier is not None
    if config.query.unknown_below and config.format == "csv" and UNKNOWN_LABEL in classifier.class_names:
        raise UserError(
            f"A class is named {UNKNOWN_LABEL!r}, which is also the CSV label under `unknown_below`. Rename the class, "
            "or set `format=jsonl`."
        )
    _log_enrollment(classifier)
    if config.save_gallery:
        classifier.save(config.save_gallery, overwrite=False)
    if not queries:
        return 0
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")  # type: ignore[union-attr]
    failure_count = write_predictions(classifier, queries, config, sys.stdout)
    return 1 if failure_count else 0


def _validate_queries(config: PredictConfig, queries: list[str]) -> None:
    if queries:
        return
    if not config.save_gallery:
        raise UserError("There is nothing to do. Name the image files or directories to classify, or `save_gallery`.")
    fields = config.get_setting_fields()
    for name in _OUTPUT_SETTINGS:
        if config.to_settings()[name] != fields[name].default:
            raise UserError(f"`{name}` has no effect without images to classify. Remove it.")


def _log_enrollment(classifier: Classifier) -> None:
    hits = classifier.head.held_out_hits.numpy()
    if len(classifier.class_names) < 2:
        accuracy = "needs two classes"
    elif not len(hits):
        accuracy = "needs a class with two examples"
    else:
        accuracy = f"is {hits.mean():.1%} ({hits.sum():,} of {len(hits):,})"
    logger.info(
        "Enrolled %d classes from %d examples; leave-one-out accuracy %s",
        len(classifier.class_names),
        len(classifier.gallery.entries),
        accuracy,
    )


if __name__ == "__main__":
    runner.run_command(PredictConfig, main, __doc__, has_operands=True)
