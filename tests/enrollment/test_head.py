import numpy as np
import pytest
import tensorflow as tf

from setfeat_tf.artifacts.model_file import StoredModel
from setfeat_tf.artifacts.named_models import load_model
from setfeat_tf.enrollment import head
from setfeat_tf.modeling.calibration import Calibration
from setfeat_tf.modeling.encoder import SetEncoder
from setfeat_tf.modeling.metrics import SetMetric
from tests.helpers.tiny_vit import write_tiny_vit

CALIBRATION = Calibration(shots=(1, 5), centres=(1.2, 0.8), scales=(3.0, 4.0), spreads=(0.2, 0.3))
MODEL_NAMES = ["class_token", "equal_weights", "calibrated_metric", "uncalibrated_metric"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    encoder = SetEncoder("setfeat4", layout=(2, 0, 0, 0), image_size=16)
    return {
        "class_token": load_model(write_tiny_vit(tmp_path_factory.mktemp("vit"))),
        "equal_weights": StoredModel(encoder, SetMetric("sum_min")),
        "calibrated_metric": StoredModel(encoder, SetMetric("match_sum"), CALIBRATION),
        "uncalibrated_metric": StoredModel(encoder, SetMetric("euclidean")),
    }


def create_episode(model, example_counts, query_count=1, noise=1.0, seed=0):
    """Returns the support sets, their labels, the query sets and their labels, from Gaussian clusters."""
    rng = np.random.default_rng(seed)
    set_shape = model.encoder.set_shape
    means = 1 + rng.standard_normal((len(example_counts), *set_shape), np.float32)
    labels = np.repeat(np.arange(len(means), dtype=np.int32), example_counts)
    query_labels = np.repeat(np.arange(len(means)), query_count)
    images = means[labels] + noise * rng.standard_normal((len(labels), *set_shape), np.float32)
    view_shape = (len(labels), len(head.get_support_views(model)), *set_shape)
    sets = images[:, None] + 0.2 * rng.standard_normal(view_shape, np.float32)
    queries = means[query_labels] + noise * rng.standard_normal((len(query_labels), *set_shape), np.float32)
    return sets, labels, queries, query_labels


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_graph_fit_matches_eager_fit_for_any_support(models, name):
    model = models[name]
    set_spec = tf.TensorSpec([None, *model.encoder.set_shape])
    support_spec = tf.TensorSpec([None, len(head.get_support_views(model)), *model.encoder.set_shape])

    @tf.function(input_signature=[support_spec, tf.TensorSpec([None], tf.int32), set_spec], autograph=False)
    def classify_in_graph(sets, labels, queries):
        return head.fit_head(model, sets, labels, tf.reduce_max(labels) + 1)(queries)

    for example_counts in ([1], [3], [1, 1], [1, 4, 2], [70, 70]):
        sets, labels, queries, _ = create_episode(model, example_counts)
        expected = head.fit_head(model, sets, labels, len(example_counts))(queries)
        for actual_output, expected_output in zip(classify_in_graph(sets, labels, queries), expected):
            np.testing.assert_allclose(actual_output, expected_output, atol=1e-4, equal_nan=False)
        for constant_sets in (np.zeros_like(sets), np.ones_like(sets)):
            probabilities, familiarity = classify_in_graph(constant_sets, labels, queries)
            np.testing.assert_allclose(np.sum(probabilities, 1), 1, atol=1e-5)
            assert np.all((familiarity >= 0) & (familiarity <= 1))


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_restored_head_gives_identical_outputs(models, name):
    sets, labels, queries, _ = create_episode(models[name], [1, 3, 2])
    fitted = head.fit_head(models[name], sets, labels, 3)
    restored = head.restore_head(models[name], fitted.to_arrays())
    for actual, expected in zip(restored(queries), fitted(queries)):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_confidence_is_calibrated_at_five_shots(models, name):
    sets, labels, queries, query_labels = create_episode(models[name], [5] * 200, query_count=20, noise=2.0)
    probabilities, familiarity = map(np.asarray, head.fit_head(models[name], sets, labels, 200)(queries))
    accuracy = np.mean(probabilities.argmax(1) == query_labels)
    assert 0.2 < accuracy < 0.9
    # The product's targets: a calibration error below 6 points, and 6 to 14% of known images below 0.1.
    assert probabilities.max(1).mean() == pytest.approx(accuracy, abs=0.06)
    assert np.mean(familiarity < 0.1) == pytest.approx(0.1, abs=0.04)


def test_metric_held_out_scores_match_refits(models):
    model = models["calibrated_metric"]
    sets, labels, _, _ = create_episode(model, [3, 1, 2])
    fit = head.SupportFit(model, sets, labels, 3)
    assert fit.held_out_indices.numpy().tolist() == [0, 1, 2, 4, 5]
    expected = [
        head.SupportFit(model, np.delete(sets, index, 0), np.delete(labels, index), 3).scorer(sets[index, :1])[0]
        for index in fit.held_out_indices.numpy()
    ]
    np.testing.assert_allclose(fit.score_held_out(fit.held_out_indices).scores, expected, atol=1e-5)


def test_other_metric_selects_nearest_mean_set(models):
    model = models["uncalibrated_metric"]
    sets, labels, queries, _ = create_episode(model, [3, 1, 2], query_count=20, noise=6.0)
    prototypes = np.stack([sets[labels == label, 0].mean(0) for label in range(3)])
    expected = np.square(queries[:, None] - prototypes).sum((2, 3)).argmin(1)
    probabilities, _ = head.fit_head(model, sets, labels, 3)(queries)
    np.testing.assert_array_equal(np.argmax(probabilities, 1), expected)


def test_ten_thousand_classes_are_fitted_and_calibrated_on_sample(models):
    model = models["class_token"]
    sets, labels, queries, query_labels = create_episode(model, [1, 2] * 5000, noise=0.3)
    fitted = head.fit_head(model, sets, labels, 10_000)
    assert len(fitted.held_out_hits) == head.MAX_CALIBRATION_EXAMPLES
    probabilities, _ = fitted(queries[::99])
    np.testing.assert_array_equal(np.argmax(probabilities, 1), query_labels[::99])
