"""Builds the classifier that the enrollment settings of a command describe."""

from setfeat_tf.config.prediction import EnrollConfig
from setfeat_tf.prediction.classifier import Classifier
from setfeat_tf.prediction.model import load, load_gallery


def load_classifier(config: EnrollConfig) -> Classifier | None:
    """Opens `gallery`, applies the removals, and then adds `support`. Returns `None` if neither is set."""
    label_file_settings = config.label_file.to_settings()
    if config.gallery is None:
        return load(config.model).enroll(config.support, **label_file_settings) if config.support else None
    classifier = load_gallery(config.gallery, config.model)
    if config.remove_classes or config.remove_examples:
        classifier = classifier.remove(config.remove_classes, config.remove_examples)
    return classifier.add(config.support, **label_file_settings) if config.support else classifier
