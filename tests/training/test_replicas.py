"""The same global step on 1, 2 and 4 replicas."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from setfeat_tf.modeling.embedder import Embedder
from setfeat_tf.runtime import devices
from tests.helpers.steps import PIXELS, SGD_SETTINGS, StepRunner, assert_relative_error_below


@pytest.mark.parametrize(
    ("precision", "replica_counts", "tolerance"),
    [
        ("float32", (1, 4), 1e-4),
        pytest.param("float32", (1, 2), 1e-4, marks=pytest.mark.slow),
        ("mixed_bfloat16", (1, 2), 0.05),
        pytest.param("mixed_float16", (1, 2), 0.02, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("phase_name", ["pretrain", "episodic"])
def test_update_is_independent_of_replica_count(phase_name, precision, replica_counts, tolerance):
    outcomes = []
    for replica_count in replica_counts:
        runner = StepRunner(phase_name, replica_count, **SGD_SETTINGS, freeze_statistics=True, precision=precision)
        # One step from equal weights: after it, rounding can change which value a maximum selects.
        loss = runner.train(1)
        outcomes.append((loss, runner.get_update(), runner.get_update(runner.train_step.averaged_encoder)))
    for expected, actual in zip(*outcomes):
        assert_relative_error_below(actual, expected, tolerance)


def test_replicas_with_equal_batches_match_one_replica_with_batch_statistics():
    single = StepRunner("pretrain", 1, **SGD_SETTINGS)
    double = StepRunner("pretrain", 2, **SGD_SETTINGS)
    batch = next(single.batches)
    single.train_on_batch(batch)
    double.train_on_batch(tf.nest.map_structure(lambda tensor: double.distribute([tensor, tensor]), batch))
    assert_relative_error_below(double.get_update(), single.get_update(), 1e-4)


def test_moving_statistics_are_averaged_over_replicas():
    runners = [StepRunner("pretrain", replica_count, mappers="1-0-0-0") for replica_count in (1, 4)]
    for runner in runners:
        runner.train(1)
    expected_layer, actual_layer = (runner.encoder.backbone.stages[0].conv1 for runner in runners)
    actual_means = runners[1].get_replica_values(actual_layer.moving_mean)
    np.testing.assert_allclose(actual_means, [expected_layer.moving_mean.numpy()] * 4, atol=1e-5)
    assert len({value.tobytes() for value in runners[1].get_replica_values(actual_layer.moving_variance)}) == 1


@pytest.mark.parametrize("freeze_statistics", [False, True])
def test_overflow_on_one_replica_skips_the_step_on_all(freeze_statistics):
    runner = StepRunner(
        "pretrain", 2, **SGD_SETTINGS, precision="mixed_float16", augment="none", freeze_statistics=freeze_statistics
    )
    batch = next(runner.batches)
    first, second = (tf.cast(shard, tf.float32) for shard in runner.strategy.experimental_local_results(batch.images))
    assert np.isfinite(runner.train_on_batch(batch._replace(images=runner.distribute([first, second * 1e9]))))
    np.testing.assert_array_equal(runner.get_weights(), runner.initial_weights)
    for _ in range(4):
        runner.train_on_batch(batch._replace(images=runner.distribute([first, second])))
    assert np.isfinite(runner.get_weights()).all()
    assert runner.get_update().any()
    for weight in runner.encoder.weights:
        np.testing.assert_array_equal(*runner.get_replica_values(weight))


def test_dropout_masks_differ_between_replicas():
    images = keras.Input((None, None, 3))
    network = keras.Model(images, keras.layers.Dropout(0.5)(keras.layers.Conv2D(8, 3)(images)))
    runner = StepRunner("pretrain", 2, backbone=network, mappers="1")
    run_backbone = tf.function(lambda: runner.strategy.run(runner.encoder.backbone, (PIXELS[:2],), {"training": True}))
    first, second = runner.strategy.experimental_local_results(run_backbone()[0])
    assert np.mean((first.numpy() == 0) != (second.numpy() == 0)) == pytest.approx(0.5, abs=0.05)


def test_embedding_uses_every_replica_and_is_independent_of_their_count():
    images = np.tile(PIXELS, (2, 1, 1, 1))[:43]
    results = []
    for replica_count in (1, 4):
        runner = StepRunner("pretrain", replica_count)
        embedder = Embedder(runner.encoder, runner.strategy)
        embedder.batch_size = 8
        results.append(embedder(images))
    np.testing.assert_array_equal(*results)
    last_copy = runner.strategy.experimental_local_results(runner.encoder.mappers[0].norm.beta.value)[3]
    last_copy.assign_add(tf.ones_like(last_copy))
    assert np.flatnonzero((embedder(images) != results[0]).any((1, 2))).tolist() == list(range(24, 32))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("phase_name", "replica_count", "settings"),
    [
        ("pretrain", 1, {"pretrain_optimizer": "muon", "head_decay": 1.0}),
        ("pretrain", 2, {"augment": "drawing"}),
        ("episodic", 2, {"train_shots": 2}),
    ],
)
def test_compiled_steps_match_uncompiled_steps(phase_name, replica_count, settings, gpu_code_path, monkeypatch):
    settings = SGD_SETTINGS | settings
    compiled = StepRunner(phase_name, replica_count, **settings)
    actual_loss = compiled.train(1)
    monkeypatch.undo()
    monkeypatch.setattr(devices, "has_gpu", lambda: False)
    reference = StepRunner(phase_name, replica_count, **settings)
    assert actual_loss == pytest.approx(reference.train(1), rel=1e-3)
    # Muon normalizes its updates, which amplifies rounding in small gradients.
    tolerance = 1e-2 if settings["pretrain_optimizer"] == "muon" else 1e-3
    assert_relative_error_below(compiled.get_update(), reference.get_update(), tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["mixed_bfloat16", "mixed_float16"])
def test_compiled_mixed_precision_steps_reduce_the_loss(precision, gpu_code_path):
    runner = StepRunner("pretrain", 1, mappers="2-0-0-0", precision=precision, pretrain_rate=0.03, steps_per_epoch=20)
    initial_loss = runner.train(5)
    runner.train(20)
    assert 0 < runner.train(5) < initial_loss / 2


@pytest.mark.gpu
@pytest.mark.parametrize("replica_count", [1, 2])
def test_few_operations_run_outside_xla(replica_count, gpu_code_path):
    runner = StepRunner("pretrain", replica_count, average_decay=0.9, precision="mixed_float16")
    graph = runner.train_step.step_function.get_concrete_function(next(runner.batches), 16).graph
    operations = [operation for operation in graph.get_operations() if operation.type not in ("Placeholder", "Const")]
    compiled = [operation for operation in operations if "_XlaMustCompile" in operation.node_def.attr]
    assert len(compiled) == (1 if replica_count == 1 else 4)
    assert len(operations) - len(compiled) < 30
    assert not [operation for operation in operations if operation.type in ("If", "StatelessIf")]


@pytest.mark.gpu
def test_compiled_embedder_uses_fixed_batch_sizes(gpu_code_path):
    runner = StepRunner("pretrain", 1)
    embedder = Embedder(runner.encoder)
    expected = runner.encoder(runner.encoder.preprocessing.crop_center(PIXELS)).numpy()
    for image_count in (3, 7, 16):
        np.testing.assert_allclose(embedder(PIXELS[:image_count]), expected[:image_count], atol=1e-4)
    assert embedder._embed_batch.experimental_get_tracing_count() == 1
