import keras
import numpy as np
import pytest

from setfeat_tf.errors import UserError
from tests.helpers.steps import SGD_SETTINGS, StepRunner

CONSTANT_SGD = SGD_SETTINGS | {"weight_decay": 0, "schedule": "step", "l2": 0, "freeze_statistics": True}
NESTEROV_FIRST_STEP = 1.9  # In learning rates, at a momentum of 0.9.


@pytest.fixture(scope="module")
def baseline():
    """The state before and after one step without any decay, and its runner."""
    runner = StepRunner("pretrain", 2, **CONSTANT_SGD)
    initial_state = runner.train_step.get_state()
    runner.train(1)
    return initial_state, runner.train_step.get_state(), runner


def train_one_step(**settings):
    runner = StepRunner("pretrain", 2, **CONSTANT_SGD | settings)
    runner.train(1)
    return runner.train_step.get_state()


def test_l2_is_coupled(baseline):
    initial_state, expected_state, _ = baseline
    difference = train_one_step(l2=0.5)["0000_kernel"] - expected_state["0000_kernel"]
    np.testing.assert_allclose(difference, -0.01 * NESTEROV_FIRST_STEP * 0.5 * initial_state["0000_kernel"], atol=1e-6)


def test_weight_decay_is_decoupled_and_applies_only_to_kernels(baseline):
    initial_state, expected_state, _ = baseline
    state = train_one_step(weight_decay=5)
    difference = state["0000_kernel"] - expected_state["0000_kernel"]
    np.testing.assert_allclose(difference, -0.01 * 5 * initial_state["0000_kernel"], atol=1e-6)
    np.testing.assert_array_equal(state["0002_gamma"], expected_state["0002_gamma"])


def test_head_decay_applies_only_to_the_classifiers(baseline):
    initial_state, expected_state, runner = baseline
    state = train_one_step(head_decay=30)
    name = f"{len(runner.encoder.variables):04d}_kernel"
    assert [key for key in state if (state[key] != expected_state[key]).any()] == [name]
    np.testing.assert_allclose(expected_state[name] - state[name], (1 - np.exp(-0.3)) * initial_state[name], atol=1e-6)


def test_moving_average_decay_starts_at_one_tenth(baseline):
    *_, runner = baseline
    expected = 0.1 * runner.initial_weights + 0.9 * runner.get_weights()
    np.testing.assert_allclose(runner.get_weights(runner.train_step.averaged_encoder), expected, atol=1e-6)


def test_checkpoint_of_another_shape_is_rejected(baseline):
    _, state, runner = baseline
    with pytest.raises(UserError, match=r"'0001_bias' has shape \(3,\); expected \(64,\)"):
        runner.train_step.set_state(state | {"0001_bias": np.zeros(3)})


def test_freeze_statistics_keeps_dropout_and_trains_the_scale():
    images = keras.Input((None, None, 3))
    normalized = keras.layers.BatchNormalization(name="norm")(keras.layers.Conv2D(8, 3)(images))
    network = keras.Model(images, keras.layers.Dropout(0.5)(normalized))
    runner = StepRunner("pretrain", 1, backbone=network, mappers="1", freeze_statistics=True)
    (seed_state,) = (variable for variable in runner.encoder.variables if variable.name == "seed_generator_state")
    runner.train(2)
    norm = runner.encoder.backbone.network.get_layer("norm")
    assert not norm.moving_mean.numpy().any()
    assert (norm.gamma.numpy() != 1).all()
    assert seed_state.numpy()[1] >= 2


def test_loss_starts_at_chance_and_overfits_one_batch():
    runner = StepRunner("pretrain", 1, schedule="step", pretrain_rate=0.01)
    batch = next(runner.batches)
    losses = [runner.train_on_batch(batch) for _ in range(40)]
    assert losses[0] == pytest.approx(np.log(4), abs=0.5)
    assert losses[-1] < 0.05
