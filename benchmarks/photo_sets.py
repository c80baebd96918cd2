"""Compares the classifier with two peers on sets of photos, and measures names, unlabeled images and calibration.

    python -m benchmarks.photo_sets --data_dir=data

It prints the tables of docs/accuracy.md, which also describes the data, and the label audit table of docs/score.md.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

import setfeat_tf
from benchmarks.photo_episodes import DEVELOPMENT_SETS, PHOTO_SETS, Episode, PhotoSet, Task, load_photo_set
from setfeat_tf.cli import runner
from setfeat_tf.config.model_presets import DEFAULT_MODEL
from setfeat_tf.config.settings import Settings, define_setting
from setfeat_tf.enrollment.gallery import Gallery, GalleryImage
from setfeat_tf.enrollment.head import fit_head, get_head_method
from setfeat_tf.enrollment.prompts import convert_name_to_words
from setfeat_tf.evaluation.statistics import compute_mean_and_ci95
from setfeat_tf.prediction.label_audit import find_suspect_examples
from setfeat_tf.runtime.text import format_markdown_table

# A set holds unit vectors, on which scikit-learn's default regularization would be far too strong.
_CLASS_TOKEN_NORM = 47.5  # The mean norm of dinov2-small's class token on the development sets.
_PEER_VECTOR_NORM = 30.0
_PEER_NAME_WEIGHT = 25.0
_CALIBRATION_BIN_COUNT = 15
_UNKNOWN_BELOW = 0.1
_MAX_SHOTS = 20
_MIN_QUERY_COUNT = 4
_MAX_SMALL_CLASS_SHOTS = 2
_UNLABELED_COUNT = 10
_MISLABELED_FRACTION = 0.1

type Row = list[str]
type NameEditor = Callable[[np.random.Generator, np.ndarray], np.ndarray | None]
type QueryScorer = Callable[[PhotoSet, Episode], np.ndarray]


@dataclasses.dataclass(frozen=True)
class PhotoSetsConfig(Settings):
    """The settings of the benchmark."""

    data_dir: Path = define_setting(Path("data"), "Holds the directories that docs/accuracy.md lists.")
    model: str = define_setting(DEFAULT_MODEL, "The model. The peers are measured only with the default one.")
    tables: tuple[str, ...] = define_setting(
        ("accuracy", "names", "unlabeled", "calibration", "audit"), "The tables to print."
    )
    photo_sets: tuple[str, ...] = define_setting(tuple(PHOTO_SETS), "The sets to measure.")
    images_per_class: int = define_setting(16, "The number of images to use of each class.", min_value=16)
    episodes: int = define_setting(20, "Episodes for each figure.", min_value=2)
    seed: int = define_setting(1000, "The seed of the episodes.")


class Benchmark:
    """Computes the rows of each table. A row has a cell for each photo set."""

    def __init__(self, config: PhotoSetsConfig) -> None:
        self._config = config
        self._model = setfeat_tf.load(config.model)
        self._photo_sets = [
            load_photo_set(self._model, config.data_dir / PHOTO_SETS[name], config.images_per_class)
            for name in config.photo_sets
        ]

    def measure_accuracy(self) -> Iterator[Row]:
        """Compares the product with the peers."""
        peers = {"DINOv2 with logistic regression": score_dinov2_peer, "SigLIP 2 with names": score_siglip_peer}
        for shots in (1, 5):
            accuracies = self._compute_accuracies(Task(shots), score_product)
            yield self._format_row(f"{shots}-shot: {self._config.model}", accuracies)
            for name, score_peer in peers.items() if self._config.model == DEFAULT_MODEL else ():
                peer_accuracies = self._compute_accuracies(Task(shots), score_peer)
                yield self._format_row(f"{shots}-shot: {name}", peer_accuracies)
                yield self._format_row("Gain over it", accuracies - peer_accuracies, is_gain=True)

    def measure_names(self) -> Iterator[Row]:
        """Measures what right, wrong and meaningless names add to the accuracy without names."""
        if not self._model.stored.has_text_tower:
            return
        yield self._format_row("Names only", self._compute_accuracies(Task(0), score_product))
        half_named = Task(lambda rng, class_count: rng.permutation(class_count) % 2)
        yield self._format_row("Half the classes have one example", self._compute_accuracies(half_named, score_product))
        numbered_vectors = self._photo_sets[0].embed_names([f"class_{index:02d}" for index in range(20)])
        edits = {
            "right names": lambda rng, vectors: vectors,
            "each name on another class": lambda rng, vectors: np.roll(vectors, rng.integers(1, len(vectors)), 0),
            "`class_07`": lambda rng, vectors: numbered_vectors[rng.permutation(len(vectors))],
            "half right, half `class_07`": lambda rng, vectors: np.where(
                rng.permutation(len(vectors))[:, None] % 2, vectors, numbered_vectors[: len(vectors)]
            ),
        }
        for shots in (1, 5):
            baseline = self._compute_accuracies(
                Task(shots), functools.partial(score_product, edit_names=lambda *_: None)
            )
            yield self._format_row(f"{shots}-shot without names", baseline)
            for name, edit in edits.items():
                accuracies = self._compute_accuracies(Task(shots), functools.partial(score_product, edit_names=edit))
                yield self._format_row(f"With {name}", accuracies - baseline, is_gain=True)

    def measure_unlabeled(self) -> Iterator[Row]:
        """Measures what unlabeled images add, on other images."""

        def sample_unequal_counts(rng: np.random.Generator, class_count: int) -> np.ndarray:
            return rng.choice([0, 0, 1, 2, 5, _UNLABELED_COUNT], class_count)

        def score_without_unlabeled(photo_set: PhotoSet, episode: Episode) -> np.ndarray:
            return score_product(photo_set, episode._replace(unlabeled=episode.unlabeled[:0]))

        equal = Task(1, _UNLABELED_COUNT, _UNLABELED_COUNT)
        tasks = {
            "1-shot, 10 a class": equal,
            "1-shot, 0 to 10 a class": equal._replace(unlabeled=sample_unequal_counts),
            "1-shot, 10 in a quarter of the classes": equal._replace(
                unlabeled=lambda rng, class_count: _UNLABELED_COUNT * (rng.permutation(class_count) % 4 == 0)
            ),
            "1-shot, a third from no class": equal._replace(enrolled_fraction=2 / 3),
        }
        for name, task in tasks.items():
            baseline = self._compute_accuracies(task, score_without_unlabeled)
            yield self._format_row(name, self._compute_accuracies(task, score_product) - baseline, is_gain=True)

    def measure_calibration(self) -> Iterator[Row]:
        """Measures the calibration error and the rejection rates."""
        max_shots = min(_MAX_SHOTS, self._config.images_per_class - _MIN_QUERY_COUNT)

        def sample_log_uniform_counts(rng: np.random.Generator, class_count: int) -> np.ndarray:
            return np.exp(rng.uniform(0, np.log(max_shots + 1), class_count)).astype(int)

        tasks = {f"{shots}-shot": Task(shots) for shots in (1, 2, 5)}
        tasks[f"1 to {max_shots} shots"] = Task(sample_log_uniform_counts)
        tasks |= {f"{shots}-shot, half the classes": Task(shots, enrolled_fraction=0.5) for shots in (1, 5)}
        tasks["1-shot, 10 unlabeled"] = Task(1, _UNLABELED_COUNT, _UNLABELED_COUNT)
        if self._model.stored.has_text_tower:
            tasks["Names only, half the classes"] = Task(0, enrolled_fraction=0.5)
        for name, task in tasks.items():
            yield [
                name,
                *(format_calibration(item, self._sample_episodes(item, task)) for item in self._photo_sets),
                "",
            ]

    def measure_audit(self) -> Iterator[Row]:
        """Measures how many injected label errors `score` lists first."""
        for shots in (5, 10):
            yield self._format_row(f"{shots}-shot", self._compute_percentages(Task(shots), compute_mislabel_recall))

    def _sample_episodes(self, photo_set: PhotoSet, task: Task) -> Iterator[Episode]:
        return photo_set.sample_episodes(task, self._config.episodes, self._config.seed)

    def _compute_percentages(self, task: Task, measure_episode: Callable[[PhotoSet, Episode], float]) -> np.ndarray:
        """Returns `[photo sets, episodes]`."""
        return 100 * np.array(
            [
                [measure_episode(item, episode) for episode in self._sample_episodes(item, task)]
                for item in self._photo_sets
            ]
        )

    def _compute_accuracies(self, task: Task, score_queries: QueryScorer) -> np.ndarray:
        def compute_accuracy(photo_set: PhotoSet, episode: Episode) -> float:
            return np.mean(
                score_queries(photo_set, episode).argmax(1) == photo_set.get_labels(episode, episode.queries)
            )

        return self._compute_percentages(task, compute_accuracy)

    def _format_row(self, title: str, values: np.ndarray, is_gain: bool = False) -> Row:
        """Formats the means of `values` `[photo sets, episodes]`, and their mean over the development sets."""
        template = "{:+.1f}" if is_gain else "{:.1f}"
        development_values = values[np.isin(self._config.photo_sets, list(DEVELOPMENT_SETS))]
        summary = (
            (template + " ± {:.1f}").format(*compute_mean_and_ci95(development_values.mean(0)))
            if len(development_values)
            else ""
        )
        return [title, *map(template.format, values.mean(1)), summary]


def score_product(photo_set: PhotoSet, episode: Episode, edit_names: NameEditor | None = None) -> np.ndarray:
    """Returns the logits of the classifier that `predict` fits. `edit_names` replaces the text vectors."""
    support = photo_set.create_support(episode)
    if edit_names:
        support = support._replace(
            text_vectors=edit_names(np.random.default_rng(episode.examples), support.text_vectors)
        )
    return get_head_method(photo_set.model.stored).fit(support)(photo_set.sets[episode.queries]).numpy()


def score_dinov2_peer(photo_set: PhotoSet, episode: Episode) -> np.ndarray:
    """Returns the log-probabilities of logistic regression on DINOv2's class token."""
    return _score_by_regression(photo_set, episode, compute_class_tokens(photo_set))


def compute_class_tokens(photo_set: PhotoSet) -> np.ndarray:
    """Returns each image's DINOv2 class token, at the scale that the network gives it."""
    return _CLASS_TOKEN_NORM * _get_global_vectors(photo_set, "dinov2")


def score_siglip_peer(photo_set: PhotoSet, episode: Episode) -> np.ndarray:
    """Returns the log-probabilities of logistic regression on SigLIP's image vector, plus its weighted name cosines."""
    vectors = _get_global_vectors(photo_set, "siglip")
    name_cosines = vectors[episode.queries] @ _embed_peer_prompts(photo_set)[episode.classes].T
    return _score_by_regression(photo_set, episode, _PEER_VECTOR_NORM * vectors) + _PEER_NAME_WEIGHT * name_cosines


@functools.cache
def _embed_peer_prompts(photo_set: PhotoSet) -> np.ndarray:
    prompts = [f"a photo of a {convert_name_to_words(name)}." for name in photo_set.class_names]
    return photo_set.model.stored.embed_texts(prompts)


def _get_global_vectors(photo_set: PhotoSet, network: str) -> np.ndarray:
    specs = photo_set.model.encoder.vector_specs
    index = [(spec.network, spec.role) for spec in specs].index((network, "global"))
    return photo_set.sets[:, index, : specs[index].width]


def _score_by_regression(photo_set: PhotoSet, episode: Episode, vectors: np.ndarray) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):  # scikit-learn warns about one example per class.
        regression = LogisticRegression().fit(vectors[episode.examples], photo_set.labels[episode.examples])
        return regression.predict_log_proba(vectors[episode.queries])


def compute_calibration_error(confidence: np.ndarray, is_correct: np.ndarray) -> float:
    """Returns the expected calibration error, in points, over bins of equal width."""
    bin_indices = np.minimum((confidence * _CALIBRATION_BIN_COUNT).astype(int), _CALIBRATION_BIN_COUNT - 1)
    return 100 * np.abs(np.bincount(bin_indices, confidence - is_correct)).sum() / len(confidence)


def format_calibration(photo_set: PhotoSet, episodes: Iterator[Episode]) -> str:
    """Returns `error / known`, then `(known in small classes)` and `/ unknown` where the episodes have them.

    All but the error are percentages of images with a familiarity below `_UNKNOWN_BELOW`.
    """
    method = get_head_method(photo_set.model.stored)
    results = []
    for episode in episodes:
        support = photo_set.create_support(episode)
        head = fit_head(method, support)
        probabilities, familiarity = map(np.asarray, head(photo_set.sets[episode.queries]))
        labels = photo_set.get_labels(episode, episode.queries)
        is_small_class = np.asarray(support.count_examples())[labels] <= _MAX_SMALL_CLASS_SHOTS
        is_unknown_rejected = np.asarray(head(photo_set.sets[episode.unknown])[1]) < _UNKNOWN_BELOW
        is_correct = probabilities.argmax(1) == labels
        results.append(
            (probabilities.max(1), is_correct, familiarity < _UNKNOWN_BELOW, is_small_class, is_unknown_rejected)
        )
    confidence, is_correct, is_rejected, is_small_class, is_unknown_rejected = map(np.concatenate, zip(*results))
    text = f"{compute_calibration_error(confidence, is_correct):.1f} / {100 * is_rejected.mean():.0f}"
    if 0 < is_small_class.mean() < 1:
        text += f" ({100 * is_rejected[is_small_class].mean():.0f})"
    return f"{text} / {100 * is_unknown_rejected.mean():.0f}" if len(is_unknown_rejected) else text


def compute_mislabel_recall(photo_set: PhotoSet, episode: Episode) -> float:
    """Moves k examples to random other classes, and returns the fraction of them among the first k suspects."""
    rng = np.random.default_rng(episode.examples)
    support = photo_set.create_support(episode)
    labels = support.class_indices.copy()
    mislabeled = rng.choice(len(labels), round(_MISLABELED_FRACTION * len(labels)), replace=False)
    labels[mislabeled] = (
        labels[mislabeled] + rng.integers(1, support.class_count, len(mislabeled))
    ) % support.class_count
    digests = [f"{index:016x}" for index in range(len(labels))]
    images = [GalleryImage(digest, label=photo_set.class_names[label]) for digest, label in zip(digests, labels)]
    gallery = Gallery(use_names=False).put_images(images, dict(zip(digests, support.sets)))
    classifier = setfeat_tf.Classifier(photo_set.model, gallery)
    suspects = find_suspect_examples(classifier)[: len(mislabeled)]
    listed_digests = {classifier.gallery.examples[suspect.example_index].digest for suspect in suspects}
    return np.mean([digests[index] in listed_digests for index in mislabeled])


def main(config: PhotoSetsConfig) -> None:
    """Prints each of `config.tables` that applies to the model."""
    benchmark = Benchmark(config)
    for table in config.tables:
        rows: Sequence[Row] = list(getattr(benchmark, f"measure_{table}")())
        if rows:
            print(format_markdown_table([table, *config.photo_sets, "Development mean"], rows), end="\n\n", flush=True)


if __name__ == "__main__":
    runner.run_command(PhotoSetsConfig, main, __doc__)
