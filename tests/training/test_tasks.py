import numpy as np
import pytest
import tensorflow as tf
from scipy import special

from setfeat_tf.config.training import EpisodicConfig
from setfeat_tf.data.pipelines import Batch
from setfeat_tf.modeling.metrics import get_metric
from setfeat_tf.training.distillation import DistillationTask
from setfeat_tf.training.tasks import EpisodicTask


@pytest.mark.parametrize(
    ("metric", "learn_scale", "top_logit", "expected_logit"),
    [
        ("sum_min", True, None, 20),
        ("sum_min", True, 3, 3),
        ("sum_min", False, None, 2),
        ("sum_min", False, 3, 3),
        ("min_min", False, 3, 3),
        ("euclidean", False, 3, 3),
        ("euclidean", False, None, 4),
    ],
)
def test_identical_sets_get_the_top_logit(metric, learn_scale, top_logit, expected_logit):
    task = EpisodicTask(EpisodicConfig(learn_scale=learn_scale, top_logit=top_logit), get_metric(metric), (2, 4), 2)
    labels = np.array([[0, 1, 0, 1]], np.int32)
    batch = Batch(None, tf.constant(labels), tf.constant([[[True, True, False, False]]]), {}, None)
    # The classes are orthogonal, and each query is identical to the support of the wrong class.
    sets = tf.constant(np.eye(4, dtype=np.float32).reshape(2, 2, 4)[[0, 1, 1, 0]])
    loss = task.compute_losses(batch, sets)["set_metric"]
    assert float(loss) == pytest.approx(np.logaddexp(0, expected_logit), rel=1e-5)
    assert float(task.compute_metrics(batch, sets)["accuracy"]) == 0
    assert bool(task.trainable_weights) == learn_scale


def compute_neighbor_cosines(sets):
    vectors = (sets - sets.mean(0)).reshape(len(sets), -1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return (vectors @ vectors.T)[~np.eye(len(sets), dtype=bool)].reshape(len(sets), -1)


def test_distillation_loss_is_the_kl_divergence_from_the_ensemble():
    rng = np.random.default_rng(0)
    student, *teachers = (rng.normal(size=(6, *shape)).astype(np.float32) for shape in ((2, 5), (3, 4), (1, 9)))
    metric = get_metric("concat")
    batch = Batch(
        None, None, None, {f"teacher_{index}": tf.constant(sets) for index, sets in enumerate(teachers)}, None
    )
    actual = DistillationTask(metric, [metric, metric], 2.0).compute_losses(batch, tf.constant(student))["distillation"]
    targets = special.softmax(np.mean([compute_neighbor_cosines(sets) for sets in teachers], 0) / 0.15, 1)
    probabilities = special.softmax(compute_neighbor_cosines(student) / 0.15, 1)
    assert float(actual) == pytest.approx(2 * special.rel_entr(targets, probabilities).sum(1).mean(), rel=1e-4)
