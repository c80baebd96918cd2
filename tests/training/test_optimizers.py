import keras
import numpy as np
import pytest
import tensorflow as tf

from setfeat_tf.training.optimizers import LearningRateSchedule, create_optimizer, update_variables
from setfeat_tf.training.tasks import ClassificationTask
from tests.helpers.steps import SGD_SETTINGS, StepRunner, assert_relative_error_below


def apply_updates(name, variables, gradient_steps, learning_rate):
    """Returns the total change of each variable."""
    initial_values = [variable.numpy() for variable in variables]
    optimizer = create_optimizer(name, LearningRateSchedule("cosine", learning_rate, 1, 1))
    optimizer.build(variables)
    for gradients in gradient_steps:
        tensors = [tf.constant(gradient, tf.float32) for gradient in gradients]
        update_variables(optimizer, tensors, variables, tf.constant(learning_rate))
    return [variable.numpy() - initial for variable, initial in zip(variables, initial_values)]


def test_muon_update_has_the_singular_vectors_of_the_gradient_and_uniform_singular_values():
    rng = np.random.default_rng(0)
    shapes = [(3, 3, 4, 8), (6, 2, 16), (6, 3, 16)]  # The last two are orthogonalized in one batch.
    gradients = [rng.normal(size=shape) * np.geomspace(1, 20, shape[-1]) for shape in shapes]
    updates = apply_updates("muon", [keras.Variable(np.zeros(shape, np.float32)) for shape in shapes], [gradients], 1.0)

    def get_matrices(kernel):
        return kernel.swapaxes(0, 1) if kernel.ndim == 3 else kernel.reshape(1, -1, kernel.shape[-1])

    for update, gradient in zip(updates, gradients):
        for update_matrix, gradient_matrix in zip(get_matrices(update), get_matrices(gradient)):
            left, _, right = np.linalg.svd(gradient_matrix, full_matrices=False)
            values = -left.T @ update_matrix @ right.T / (0.2 * np.sqrt(max(gradient_matrix.shape)))
            np.testing.assert_allclose(values, np.diag(np.diag(values)), atol=1e-3)
            np.testing.assert_allclose(np.diag(values), 1, atol=0.35)


def test_muon_matches_keras_on_a_single_matrix():
    gradients = np.random.default_rng(0).normal(size=(3, 12, 5)).astype(np.float32)
    kernel = keras.Variable(np.zeros((1, 1, 12, 5), np.float32))
    (actual,) = apply_updates("muon", [kernel], gradients[:, None, None, None], 0.1)
    expected = keras.Variable(np.zeros((12, 5), np.float32))
    optimizer = keras.optimizers.Muon(0.1, weight_decay=None)
    for gradient in gradients:
        optimizer.apply([tf.constant(gradient)], [expected])
    np.testing.assert_allclose(actual[0, 0], expected, atol=1e-5)


@pytest.mark.parametrize(
    "create_variable",
    [
        lambda: keras.Variable(np.ones(8, np.float32)),
        lambda: keras.Variable(np.ones((3, 3, 8, 1), np.float32)),
        lambda: ClassificationTask((2, 4), 5).kernel,
    ],
    ids=["bias", "depthwise", "classifiers"],
)
def test_muon_uses_adam_for_other_weights(create_variable):
    variable = create_variable()
    gradients = np.random.default_rng(0).normal(size=(3, *variable.shape)).astype(np.float32)
    expected = keras.Variable(np.zeros(variable.shape, np.float32))
    adam = keras.optimizers.Adam(0.1)
    for gradient in gradients:
        adam.apply([tf.constant(gradient)], [expected])
    np.testing.assert_allclose(apply_updates("muon", [variable], gradients[:, None], 0.1)[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "expected_schedule"),
    [
        ("cosine", keras.optimizers.schedules.CosineDecay(0.1 / 7, 194, warmup_target=0.1, warmup_steps=6)),
        ("step", keras.optimizers.schedules.ExponentialDecay(0.1, 60, 0.2, staircase=True)),
        ("constant", lambda step: 0.1),
    ],
)
def test_schedule_matches_keras(kind, expected_schedule):
    schedule = LearningRateSchedule(kind, 0.1, epochs=100, steps_per_epoch=2)
    for step in (0, 3, 5, 6, 7, 59, 60, 130, 199, 200):
        assert float(schedule(step)) == pytest.approx(float(expected_schedule(step)), rel=1e-4, abs=1e-8)


def test_muon_update_is_independent_of_replica_count():
    settings = SGD_SETTINGS | {"pretrain_optimizer": "muon", "weight_decay": 5, "freeze_statistics": True}
    single, double = (StepRunner("pretrain", replica_count, **settings) for replica_count in (1, 2))
    assert double.train(3) == pytest.approx(single.train(3), rel=1e-3)
    assert_relative_error_below(double.get_update(), single.get_update(), 0.01)
    np.testing.assert_array_equal(*double.get_replica_values(double.encoder.trainable_weights[0]))
