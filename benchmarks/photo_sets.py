"""Compares the classifier with logistic regression on six sets of photos, and measures its calibration.

    python -m benchmarks.photo_sets --data_dir=data

It prints the tables of docs/predict.md, which also describes the data. Every image is embedded once, into a gallery
in --cache_dir, and each episode is a classifier of some of that gallery's examples.
"""

import dataclasses
import functools
import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from sklearn.linear_model import LogisticRegression

import setfeat_tf
from setfeat_tf.cli import runner
from setfeat_tf.config.prediction import DEFAULT_MODEL
from setfeat_tf.config.settings import Settings, setting
from setfeat_tf.enrollment.gallery import Gallery
from setfeat_tf.enrollment.head import SupportFit, compute_whitening_recipe
from setfeat_tf.enrollment.whitening import WhitenedFit
from setfeat_tf.evaluation.statistics import compute_mean_and_ci95
from setfeat_tf.modeling.prototypes import compute_prototypes
from setfeat_tf.runtime.text import format_markdown_table

SELECTION_SETS = ("birds", "eurosat", "traffic_signs")
CONFIRMATION_SETS = ("neu_defects", "dtd", "grocery")
PHOTO_SETS = (*SELECTION_SETS, *CONFIRMATION_SETS)
BASELINE = "Class token, logistic regression"
PRODUCT = "+ whole-image view (the product)"
# The minimum and the maximum example count of a class. Each class's count is uniform between them.
SHOT_RANGES = {"1 shot": (1, 1), "5 shots": (5, 5), "1 to 8 shots": (1, 8)}
_BIRD_CLASS_COUNT = 20
_NORM_IMAGE_COUNT = 4
_NO_WHITENING_SHRINKAGE = 1e9
_CALIBRATION_BIN_COUNT = 15
_UNKNOWN_BELOW = 0.1

logger = logging.getLogger("setfeat_tf")


@dataclasses.dataclass(frozen=True)
class PhotoSetsConfig(Settings):
    """The settings of the benchmark."""

    data_dir: Path = setting(Path("data"), "Holds photo_sets/NAME/CLASS/ and CUB_200_2011/images/CLASS/.")
    cache_dir: Path = setting(Path("runs/photo_sets"), "Keeps the embeddings between runs.")
    model: str = setting(DEFAULT_MODEL, "A DINOv2 model.")
    images_per_class: int = setting(16, "The last images of each class, by file name, to use.", min_value=9)
    episodes: int = setting(30, "Episodes for each figure.", min_value=2)


class Episode(NamedTuple):
    """A support gallery, with the sets of the other images: those of its classes, and those of other classes."""

    support: Gallery
    query_sets: np.ndarray
    query_labels: np.ndarray
    unknown_sets: np.ndarray


def list_images(config: PhotoSetsConfig, name: str) -> dict[str, list[Path]]:
    """Returns the images of a photo set by class. The birds are the first classes of CUB's test split."""
    if name == "birds":
        directories = sorted((config.data_dir / "CUB_200_2011" / "images").iterdir())[3::4][:_BIRD_CLASS_COUNT]
    else:
        directories = sorted((config.data_dir / "photo_sets" / name).iterdir())
    return {directory.name: sorted(directory.iterdir())[-config.images_per_class :] for directory in directories}


def load_photo_set(config: PhotoSetsConfig, model: setfeat_tf.Model, name: str) -> Gallery:
    """Returns the gallery of all the images of a photo set, from the cache if it is there."""
    path = config.cache_dir / f"{name}-{config.images_per_class}-{model.stored.fingerprint}.npz"
    if not path.exists():
        logger.info("Embedding %s with %s", name, model.source)
        model.enroll(list_images(config, name)).save(path)
    return model.load_gallery(path).gallery


def sample_episodes(
    gallery: Gallery, shot_range: tuple[int, int], episode_count: int, ways: int | None = None
) -> Iterator[Episode]:
    """Yields episodes that depend only on the examples' paths and labels, so that all models get the same ones."""
    rng = np.random.default_rng(0)
    path_order = np.argsort([example.path for example in gallery.examples])
    for _ in range(episode_count):
        classes = np.sort(rng.permutation(len(gallery.class_names))[:ways])
        is_support = np.zeros(len(gallery.examples), bool)
        for class_index in classes:
            members = path_order[gallery.class_indices[path_order] == class_index]
            is_support[rng.choice(members, rng.integers(*shot_range, endpoint=True), replace=False)] = True
        is_known = np.isin(gallery.class_indices, classes)
        is_query = is_known & ~is_support
        yield Episode(
            support=gallery.select_examples([gallery.examples[index].key for index in np.flatnonzero(is_support)]),
            query_sets=gallery.sets[is_query, 0],
            query_labels=np.searchsorted(classes, gallery.class_indices[is_query]),
            unknown_sets=gallery.sets[~is_known, 0],
        )


def measure_class_token_norm(model: setfeat_tf.Model, gallery: Gallery) -> float:
    """Returns the mean norm of the network's class token, on a few images. The sets hold it as a unit vector."""
    paths = [example.path for example in gallery.examples[:: len(gallery.examples) // _NORM_IMAGE_COUNT]]
    pixels = np.stack([image.views[0] for image in model.decode_queries(paths)])
    class_tokens = model.encoder.backbone(model.encoder.preprocessing.crop_center(pixels))[-1]
    return float(np.linalg.norm(class_tokens, axis=-1).mean())


def score_dinov2_methods(model: setfeat_tf.Model, token_norm: float, episode: Episode) -> dict[str, np.ndarray]:
    """Returns the class scores of the baseline, and of the classifier as its components are added in turn."""
    sets = episode.support.sets
    labels = episode.support.class_indices
    class_count = len(episode.support.class_names)
    token_index = model.encoder.backbone.get_class_token_index(model.encoder.layout)
    recipe = compute_whitening_recipe(model.stored, sets, labels, class_count)

    def score_one_view(vector_weights: tf.Tensor, shrinkage: float) -> np.ndarray:
        return WhitenedFit(sets[:, :1], labels, class_count, vector_weights, shrinkage).scorer(episode.query_sets)

    # The baseline gets the token at its original scale. On unit vectors, its regularization would be far stronger.
    with warnings.catch_warnings(action="ignore"):  # scikit-learn warns about one example per class.
        regression = LogisticRegression().fit(token_norm * sets[:, 0, token_index], labels)
    return {
        BASELINE: regression.predict_proba(token_norm * episode.query_sets[:, token_index]),
        "Class token, nearest mean": score_one_view(tf.one_hot(token_index, sets.shape[2]), _NO_WHITENING_SHRINKAGE),
        "+ sets": score_one_view(recipe.vector_weights, _NO_WHITENING_SHRINKAGE),
        "+ whitening": score_one_view(recipe.vector_weights, recipe.shrinkage),
        PRODUCT: setfeat_tf.Classifier(model, episode.support).classify_sets(episode.query_sets)[0],
    }


def score_small_model_methods(model: setfeat_tf.Model, episode: Episode) -> dict[str, np.ndarray]:
    """Returns the class scores of the paper's classifier and of the whitened one."""
    support = episode.support
    class_count = len(support.class_names)
    prototypes = compute_prototypes(support.sets[:, 0], support.class_indices, class_count)
    fit = SupportFit(model.stored, support.sets, support.class_indices, class_count)
    return {
        f"{model.source}, sum-min": model.stored.metric(episode.query_sets, prototypes),
        f"{model.source}, whitened": fit.scorer(episode.query_sets),
    }


def compute_calibration_error(confidence: np.ndarray, is_correct: np.ndarray) -> float:
    """Returns the expected calibration error, in points, over bins of equal width."""
    bin_indices = np.minimum((confidence * _CALIBRATION_BIN_COUNT).astype(int), _CALIBRATION_BIN_COUNT - 1)
    return 100 * np.abs(np.bincount(bin_indices, confidence - is_correct)).sum() / len(confidence)


def format_calibration(model: setfeat_tf.Model, episodes: Iterator[Episode]) -> str:
    """Returns the calibration error, and the percentages of known and of any unknown images below the threshold."""
    confidence = []
    is_correct = []
    known_familiarity = []
    unknown_familiarity = []
    for episode in episodes:
        classifier = setfeat_tf.Classifier(model, episode.support)
        probabilities, familiarity = classifier.classify_sets(episode.query_sets)
        confidence.extend(probabilities.max(1))
        is_correct.extend(probabilities.argmax(1) == episode.query_labels)
        known_familiarity.extend(familiarity)
        _, familiarity = classifier.classify_sets(episode.unknown_sets)
        unknown_familiarity.extend(familiarity)
    error = compute_calibration_error(np.array(confidence), np.array(is_correct))
    rates = [np.mean(np.less(values, _UNKNOWN_BELOW)) for values in (known_familiarity, unknown_familiarity) if values]
    return " / ".join([f"{error:.1f}", *(f"{rate:.1%}" for rate in rates)])


def format_accuracy_table(title: str, accuracies: dict[str, dict[str, list[float]]]) -> str:
    """Formats the episode `accuracies` by method and photo set, with the product's paired gain over the baseline."""
    arrays = {method: np.array([by_set[name] for name in PHOTO_SETS]) for method, by_set in accuracies.items()}

    def select_columns(values: np.ndarray) -> Sequence[np.ndarray]:
        return [*values, values[len(SELECTION_SETS) :].mean(0), values.mean(0)]

    rows = [[method, *(f"{column.mean():.1f}" for column in select_columns(array))] for method, array in arrays.items()]
    gains = map(compute_mean_and_ci95, select_columns(arrays[PRODUCT] - arrays[BASELINE]))
    rows.append(["Gain over logistic regression", *(f"{mean:+.1f} ± {ci95:.1f}" for mean, ci95 in gains)])
    return format_markdown_table([title, *PHOTO_SETS, "Last three", "All six"], rows)


def main(config: PhotoSetsConfig) -> None:
    """Prints an accuracy table for each of `SHOT_RANGES`, and then the calibration table."""
    model = setfeat_tf.load(config.model)
    small_model = setfeat_tf.load("setfeat4-mini")
    galleries = {name: load_photo_set(config, model, name) for name in PHOTO_SETS}
    comparisons = []
    for name, gallery in galleries.items():
        score_dinov2 = functools.partial(score_dinov2_methods, model, measure_class_token_norm(model, gallery))
        score_small_model = functools.partial(score_small_model_methods, small_model)
        comparisons.append((name, gallery, score_dinov2))
        comparisons.append((name, load_photo_set(config, small_model, name), score_small_model))
    for title, shot_range in SHOT_RANGES.items():
        accuracies: dict[str, dict[str, list[float]]] = {}
        for name, gallery, score_methods in comparisons:
            for episode in sample_episodes(gallery, shot_range, config.episodes):
                for method, scores in score_methods(episode).items():
                    accuracy = 100 * np.mean(np.argmax(scores, 1) == episode.query_labels)
                    accuracies.setdefault(method, {}).setdefault(name, []).append(accuracy)
        print(format_accuracy_table(title, accuracies), end="\n\n", flush=True)

    tasks = {
        "5 shots, 2 classes": (5, 2),
        "5 shots, 5 classes": (5, 5),
        "5 shots, all classes": (5, None),
        "1 shot, all classes": (1, None),
    }
    rows = []
    for name, gallery in galleries.items():
        samples = [sample_episodes(gallery, (shots, shots), config.episodes, ways) for shots, ways in tasks.values()]
        rows.append([name, *(format_calibration(model, episodes) for episodes in samples)])
    print(format_markdown_table(["Error / known / unknown", *tasks], rows))


if __name__ == "__main__":
    runner.run_command(PhotoSetsConfig, main, __doc__)
