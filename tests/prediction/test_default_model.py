"""The default model with its real weights, which are loaded once. Without a network and a cache, these are skipped."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageDraw

import setfeat_tf
from setfeat_tf.config.model_presets import DEFAULT_MODEL, MODEL_PRESETS
from setfeat_tf.modeling import text_tower
from setfeat_tf.modeling.tokenizer import tokenize_texts
from tests.helpers.hub import fetch_or_skip
from tests.modeling.reference import record_dinov2, record_siglip

SHAPE_NAMES = ("circle", "square", "triangle")


@pytest.fixture(scope="module")
def model():
    fetch_or_skip(DEFAULT_MODEL)
    return setfeat_tf.load()


def draw_shape(name, color, left=110):
    """Returns a 16:9 frame with one shape."""
    image = Image.new("RGB", (320, 180), "white")
    draw = ImageDraw.Draw(image)
    if name == "triangle":
        draw.polygon([(left, 140), (left + 50, 40), (left + 100, 140)], color)
    else:
        (draw.ellipse if name == "circle" else draw.rectangle)((left, 40, left + 100, 140), color)
    return image


def test_pinned_fingerprint_equals_computed_one(model):
    assert dataclasses.replace(model.stored).fingerprint == MODEL_PRESETS["siglip2-dinov2"].fingerprint


def test_siglip_towers_match_transformers(model):
    record_dinov2.assert_matches_transformers(model.encoder.backbone.networks[1], record_siglip, "siglip2-base", 1e-3)
    reference = np.load(record_siglip.REFERENCE_PATH)
    token_ids = tokenize_texts(fetch_or_skip("siglip2-base") / "tokenizer.model", record_siglip.TEXTS, 64)
    np.testing.assert_array_equal(token_ids, reference["siglip2-base_token_ids"])
    np.testing.assert_allclose(model.stored.embed_texts(record_siglip.TEXTS), reference["siglip2-base_text"], atol=1e-4)


def test_compiled_embedding_matches_the_layers(model):
    pixels = np.array(draw_shape("circle", "red").resize((224, 224)))[None]
    np.testing.assert_allclose(model.embed(pixels), model.encoder(pixels), atol=1e-4)


def test_names_alone_classify_and_saved_gallery_needs_no_text_tower(model, tmp_path, monkeypatch):
    model.enroll(classes=SHAPE_NAMES).save(tmp_path / "gallery.npz")
    monkeypatch.delattr(text_tower, "embed_texts")
    predictions = model.load_gallery(tmp_path / "gallery.npz").predict(draw_shape(name, "red") for name in SHAPE_NAMES)
    assert tuple(prediction.label for prediction in predictions) == SHAPE_NAMES


def test_one_example_of_each_class_classifies_shapes_at_the_edge_of_the_frame(model):
    classifier = model.enroll([draw_shape(name, "red") for name in SHAPE_NAMES], ["0", "1", "2"], use_names=False)
    predictions = classifier.predict(draw_shape(name, "blue", left=2) for name in SHAPE_NAMES)
    assert [prediction.label for prediction in predictions] == ["0", "1", "2"]


@pytest.mark.slow
def test_enrollment_peaks_under_2500_megabytes(tmp_path):
    fetch_or_skip(DEFAULT_MODEL)
    for name in SHAPE_NAMES:
        (tmp_path / name).mkdir()
        for left in range(0, 200, 25):
            draw_shape(name, "red", left).save(tmp_path / name / f"{left}.png")
    code = "import resource, sys, setfeat_tf; setfeat_tf.load().enroll(sys.argv[1]).predict(sys.argv[1] + '/circle');"
    code += "print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"
    peak_kibibytes = int(subprocess.check_output([sys.executable, "-c", code, tmp_path]))
    assert peak_kibibytes * 1024 < 2.5e9
