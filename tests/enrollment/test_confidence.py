import numpy as np
import pytest
import scipy.special
import scipy.stats
import tensorflow as tf

from setfeat_tf.enrollment.confidence import HeldOutScores, Prior, fit_confidence

PRIOR = Prior(scale=10.0, score_mean=0.4, score_deviation=0.15)


def fit_to_scores(scores, labels):
    scores = tf.constant(scores, tf.float32)
    return fit_confidence(PRIOR, HeldOutScores(scores, tf.reduce_max(scores, 1)), tf.constant(labels, tf.int32))


def test_confidence_without_scores_is_prior():
    confidence = fit_to_scores(np.zeros((0, 3)), [])
    assert float(confidence.scale) == pytest.approx(PRIOR.scale, rel=1e-5)
    levels = np.array([0.01, 0.1, 0.5, 0.9])
    best_scores = scipy.stats.norm.ppf(levels, PRIOR.score_mean, PRIOR.score_deviation).astype(np.float32)
    np.testing.assert_allclose(confidence.compute_familiarity(best_scores), levels, atol=1e-5)


@pytest.mark.parametrize("true_scale", [4.0, 25.0])
def test_many_scores_override_prior(true_scale):
    rng = np.random.default_rng(0)
    scores = rng.normal(0, 1.5 / true_scale, (4000, 5))
    labels = [rng.choice(5, p=probabilities) for probabilities in scipy.special.softmax(true_scale * scores, 1)]
    confidence = fit_to_scores(scores, labels)
    assert np.log(confidence.scale / true_scale) == pytest.approx(0, abs=0.1)  # One step of the grid.
    levels = np.array([0.1, 0.5, 0.9])
    familiarity = confidence.compute_familiarity(np.quantile(scores.max(1), levels).astype(np.float32))
    np.testing.assert_allclose(familiarity, levels, atol=0.01)  # One step of the quantile levels.


def test_few_correct_scores_do_not_give_certainty():
    confidence = fit_to_scores([[0.5, 0.4], [0.4, 0.5]], [0, 1])
    assert PRIOR.scale < float(confidence.scale) < 2 * PRIOR.scale
