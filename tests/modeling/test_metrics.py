import numpy as np
import pytest
import tensorflow as tf

from setfeat_tf.errors import UserError
from setfeat_tf.modeling import losses
from setfeat_tf.modeling.metrics import SetMetric, get_metric, serialize_metric
from setfeat_tf.modeling.prototypes import compute_prototypes


def compute_cosine(first, second):
    return first.ravel() @ second.ravel() / np.linalg.norm(first) / np.linalg.norm(second)


def compute_nearest_cosines(query, prototype):
    return sorted((max(compute_cosine(vector, other) for other in prototype) for vector in query), reverse=True)


ORACLES = {
    SetMetric("match_sum"): lambda query, prototype: sum(map(compute_cosine, query, prototype, strict=True)),
    SetMetric("min_min"): lambda query, prototype: compute_nearest_cosines(query, prototype)[0],
    SetMetric("sum_min"): lambda query, prototype: sum(compute_nearest_cosines(query, prototype)),
    SetMetric("top_m", 3): lambda query, prototype: sum(compute_nearest_cosines(query, prototype)[:3]),
    SetMetric("concat"): compute_cosine,
    SetMetric("euclidean"): lambda query, prototype: -np.square(query - prototype).sum(),
}


def compute_expected_loss(loss, labels, sets):
    terms = []
    for turn in range(loss.turns):
        support = {label: np.flatnonzero(labels == label)[turn * loss.shots :][: loss.shots] for label in set(labels)}
        prototypes = {label: sets[indices].mean(0) for label, indices in support.items()}
        for query in set(range(len(labels))) - set(np.concatenate(list(support.values()))):
            logits = {label: loss.scale * ORACLES[loss.metric](sets[query], mean) for label, mean in prototypes.items()}
            terms.append(np.logaddexp.reduce(list(logits.values())) - logits[labels[query]])
    return np.mean(terms)


@pytest.mark.parametrize("metric", ORACLES, ids=repr)
def test_metric_matches_brute_force(metric):
    rng = np.random.default_rng(0)
    queries, prototypes = (rng.normal(size=(2, count, 5, 7)).astype(np.float32) for count in (4, 3))
    oracle = ORACLES[metric]
    expected = [
        [[oracle(query, prototype) for prototype in episode_prototypes] for query in episode_queries]
        for episode_queries, episode_prototypes in zip(queries, prototypes)
    ]
    np.testing.assert_allclose(metric(queries, prototypes), expected, rtol=1e-5, atol=1e-5)
    assert metric.get_max_similarity((5, 7)) == pytest.approx(oracle(queries[0, 0], queries[0, 0]), abs=1e-5)
    assert get_metric(**serialize_metric(metric)) == metric


def test_unknown_metric_is_rejected():
    with pytest.raises(UserError, match="already imported.*metric=hausdorff"):
        SetMetric("hausdorff")


def test_subclass_cannot_replace_a_built_in_metric():
    with pytest.raises(UserError, match="'sum_min' is built in"):
        type("SumMin", (SetMetric,), {"__module__": __name__})


def test_prototypes_ignore_negative_indices_within_each_episode():
    sets = np.random.default_rng(0).normal(size=(2, 4, 3, 5)).astype(np.float32)
    actual = compute_prototypes(sets, [[1, 0, 1, -1], [-1, 0, 0, 0]], 2)
    expected = [[sets[0, 1], sets[0, [0, 2]].mean(0)], [sets[1, 1:].mean(0), np.zeros((3, 5))]]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("loss", "class_sizes"),
    [
        (losses.SumMinLoss(3), [5, 5, 5]),
        (losses.SumMinLoss(3, shots=2, turns=2, scale=2.5), [5, 5, 5]),
        (losses.MatchSumLoss(3, turns=5), [5, 5, 5]),
        (losses.MinMinLoss(3, shots=3), [5, 5, 5]),
        (losses.TopMLoss(3, top_m=3), [5, 5, 5]),
        (losses.ConcatLoss(3), [5, 5, 5]),
        pytest.param(losses.SetLoss(4, shots=3, metric="euclidean", scale=0.1), [5, 2, 0, 6], id="small_classes"),
    ],
)
def test_loss_matches_brute_force(loss, class_sizes):
    rng = np.random.default_rng(1)
    labels = rng.permutation(np.repeat(np.arange(loss.ways), class_sizes))
    sets = rng.normal(size=(len(labels), 5, 7)).astype(np.float32)
    expected = pytest.approx(compute_expected_loss(loss, labels, sets), rel=1e-5)
    assert float(loss(labels, sets)) == expected
    assert float(loss(np.stack([labels] * 2), np.stack([sets] * 2))) == expected


def test_label_outside_the_episode_gives_nan():
    assert np.isnan(losses.SumMinLoss(2)([0, 0, 1, 1, 7], tf.ones([5, 2, 3])))


def test_loss_with_a_fixed_metric_rejects_another():
    with pytest.raises(UserError, match="always uses sum_min"):
        losses.SumMinLoss(2, metric="concat")


def test_loss_compiles_under_xla_with_a_trainable_scale():
    scale = tf.Variable(2.0)
    loss = losses.TopMLoss(2, turns=2, top_m=2, scale=lambda: scale)
    sets = tf.random.stateless_normal([4, 3, 5], [0, 0])

    def compute_loss_and_gradient():
        with tf.GradientTape() as tape:
            value = loss([0, 0, 1, 1], sets)
        return value, tape.gradient(value, scale)

    expected = compute_loss_and_gradient()
    assert expected[1] != 0
    np.testing.assert_allclose(tf.function(compute_loss_and_gradient, jit_compile=True)(), expected, rtol=1e-4)
