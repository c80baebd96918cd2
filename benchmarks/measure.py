"""Runs one measurement of the product, and prints it as a line of JSON.

python -m benchmarks.measure pipeline|update|episodes|paper_test|decode [TRAIN_FLAG...]
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import numpy as np

from benchmarks.sample_data import write_classes
from setfeat_tf.cli.flags import parse_arguments
from setfeat_tf.config.training import TrainConfig
from setfeat_tf.data import cache
from setfeat_tf.data.sources import load_labeled_images
from setfeat_tf.images.resize_spec import ResizeSpec
from setfeat_tf.runtime.tensorflow_import import import_tensorflow

Measurements = dict[str, float]


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_median_seconds(function: Callable[[], object]) -> float:
    """Returns the median of three calls after a warm-up."""
    function()
    return statistics.median(measure_seconds(function) for _ in range(3))


def measure_pipeline(config: TrainConfig) -> Measurements:
    """Measures the images per second that tf.data supplies as pretraining batches and as episodes."""
    import_tensorflow()
    import tensorflow as tf

    from setfeat_tf.data import pipelines
    from setfeat_tf.data.episodes import EpisodeSampler, EpisodeShape

    size = config.augmentation.stored_size or 142
    labels = np.arange(6400, dtype=np.int32) // 100
    pixels = np.random.default_rng(0).integers(0, 256, (len(labels), size, size, 3), np.uint8)
    samplers = {
        "batch": pipelines.ShuffledBatchSampler(labels, config.pretrain.batch_size, 0),
        "episode": pipelines.EpisodeBatchSampler(EpisodeSampler(labels), EpisodeShape(16, (1,), 3), 1, True, 0),
    }
    measurements = {}
    for name, sampler in samplers.items():
        batches = pipelines.Pipeline(pixels, sampler, 0).create_dataset(0, tf.distribute.InputContext()).take(1000)
        seconds = measure_median_seconds(lambda batches=batches: batches.reduce(0, lambda count, _: count + 1))
        measurements[f"{name}_images_per_second"] = 1000 * sampler.sample(0).item_indices.size / seconds
    return measurements


def measure_update(config: TrainConfig) -> Measurements:
    """Measures the time of one optimizer update of the backbone and its mappers."""
    import_tensorflow()
    import tensorflow as tf

    from setfeat_tf.modeling.encoder import SetEncoder
    from setfeat_tf.runtime import devices
    from setfeat_tf.training import optimizers

    variables = SetEncoder(config.model.backbone).trainable_weights
    schedule = optimizers.LearningRateSchedule("constant", 1e-3, 1, 1)
    optimizer = optimizers.create_optimizer(config.pretrain.pretrain_optimizer, schedule)
    optimizer.build(variables)
    gradients = [tf.random.normal(variable.shape) for variable in variables]

    @tf.function(jit_compile=devices.has_gpu(), autograph=False)
    def apply_update(gradients: list[tf.Tensor]) -> tf.Tensor:
        optimizers.update_variables(optimizer, gradients, variables, schedule(0))
        return tf.reduce_sum(variables[0])

    return {"milliseconds": 1000 * measure_median_seconds(lambda: apply_update(gradients).numpy())}


def measure_episodes(config: TrainConfig) -> Measurements:
    """Measures the time to sample and score 10,000 episodes at 1 shot and as many at 5."""
    import_tensorflow()
    from setfeat_tf.data.episodes import EpisodeSampler
    from setfeat_tf.evaluation.episode_classifiers import compute_accuracies, create_prototype_classifier
    from setfeat_tf.modeling.metrics import get_metric

    rng = np.random.default_rng(0)
    sets = rng.standard_normal((12_000, 10, 64), np.float32)
    sampler = EpisodeSampler(np.arange(12_000) // 600)
    classifier = create_prototype_classifier(get_metric(config.model.metric, config.model.top_m))

    def score_episodes() -> None:
        for shots in (1, 5):
            compute_accuracies(sets, sampler.sample_episodes(5, shots, 15, 10_000, rng), classifier)

    return {"seconds": measure_seconds(score_episodes)}


def measure_paper_test(config: TrainConfig) -> Measurements:
    """Measures the whole `evaluate` command on 12,000 files that are not cached."""
    data_directory = write_classes(config.run_directory / "test", 20, 600).parent
    command = [sys.executable, "-m", "setfeat_tf.evaluate", f"--data_dir={data_directory}"]
    return {"seconds": measure_seconds(lambda: subprocess.run(command, check=True, capture_output=True))}


def measure_decode(config: TrainConfig) -> Measurements:
    """Measures the time to list and cache 60,000 files, and then to open the cache again."""
    directory = write_classes(config.run_directory, 60, 1000)

    def load_pixels() -> None:
        cache.load_pixels(load_labeled_images(directory), ResizeSpec(84))

    return {"first_seconds": measure_seconds(load_pixels), "cached_seconds": measure_seconds(load_pixels)}


MEASUREMENTS = {
    "pipeline": measure_pipeline,
    "update": measure_update,
    "episodes": measure_episodes,
    "paper_test": measure_paper_test,
    "decode": measure_decode,
}


def main(name: str = "", *flags: str) -> None:
    if name not in MEASUREMENTS:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as directory:
        os.environ["SETFEAT_CACHE_DIR"] = f"{directory}/cache"
        measurements = MEASUREMENTS[name](parse_arguments(TrainConfig, [f"--run_dir={directory}/run", *flags]).config)
    measurements["peak_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({key: round(value, 2) for key, value in measurements.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
