"""The classifier as a scikit-learn estimator."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from setfeat_tf.data.labels import convert_labels
from setfeat_tf.errors import UserError
from setfeat_tf.prediction.model import load


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier of images. `fit` enrolls them, and predictions have the type of the labels.

    `X` is a sequence with one image for each sample: a path, encoded bytes, a Pillow image or a uint8 array.

    Args:
        model: Anything that `load` takes. A `Model` is shared by clones of the estimator, instead of being loaded by
            each.

    Attributes:
        classes_: The distinct labels, sorted.
        classifier_: The fitted `Classifier`, which can be saved and exported.

    Example:
        >>> images = np.stack([np.full((84, 84, 3), value, np.uint8) for value in (0, 10, 245, 255)])
        >>> estimator = setfeat_tf.FewShotClassifier("setfeat4-mini").fit(images[::2], [2, 10])
        >>> estimator.predict(images[1::2]).tolist()
        [2, 10]
    """

    def __init__(self, model: Any = None) -> None:
        self.model = model

    def fit(self, X: Any, y: Any) -> Self:
        """Enrolls the images `X` under the labels `y`, and returns the estimator.

        Raises:
            UserError: If an image is unreadable or has two labels, or two labels have the same class name.
        """
        labels = column_or_1d(y, warn=True)
        check_classification_targets(labels)
        classes = np.unique(labels)
        class_names = convert_labels(classes)
        if len(set(class_names)) < len(classes):
            raise UserError("Two labels in `y` differ only in their Unicode form or in invisible characters.")
        self.classifier_ = load(self.model).enroll(_list_samples(X), labels)
        self.classes_ = classes
        # The classifier sorts its classes as text.
        self._class_columns = np.argsort(np.argsort(np.array(class_names, object)))
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Returns the probabilities `[samples, classes]`, in the order of `classes_`.

        Raises:
            UserError: If an image is unreadable, or a sample is not exactly one image.
        """
        check_is_fitted(self)
        samples = _list_samples(X)
        sets = self.classifier_.model.embed(samples)
        if len(sets) != len(samples):
            raise UserError(f"Each sample in `X` must be one image. Received: {len(sets)} in {len(samples)} samples")
        probabilities, _ = self.classifier_.classify_sets(sets)
        return probabilities[:, self._class_columns]

    def predict(self, X: Any) -> np.ndarray:
        """Returns the most probable element of `classes_` for each sample. It raises as `predict_proba` does."""
        class_indices = self.predict_proba(X).argmax(1)
        return self.classes_[class_indices]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.one_d_array = True
        tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = True
        tags.input_tags.string = True
        return tags


def _list_samples(samples: Any) -> list[Any]:
    """Splits `samples` along its first axis, so that an array `[N, height, width]` is N grayscale images."""
    return list(np.asarray(samples) if hasattr(samples, "__array__") else samples)
