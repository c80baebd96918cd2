import numpy as np
import pytest
import tensorflow as tf

import setfeat_tf
from setfeat_tf.artifacts.named_models import load_model
from setfeat_tf.errors import UserError
from setfeat_tf.modeling.backbones import shared_blocks
from setfeat_tf.modeling.backbones.transformer_layers import TransformerBlock
from setfeat_tf.modeling.embedder import Embedder
from setfeat_tf.runtime import devices
from tests.helpers.fixtures import create_image
from tests.helpers.tiny_vit import IMAGE_SIZE, SIGLIP_WIDTH, WIDTH, write_tiny_two_network_model

PIXELS = np.stack([create_image(class_index, 0, (IMAGE_SIZE, IMAGE_SIZE)) for class_index in range(3)])


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return write_tiny_two_network_model(tmp_path_factory.mktemp("two_networks"))


@pytest.mark.parametrize("min_optimized_width", [1, 10_000])
def test_embedder_matches_an_eager_call_after_the_weights_change(model_path, min_optimized_width, monkeypatch):
    monkeypatch.setattr(shared_blocks, "_MIN_OPTIMIZED_WIDTH", min_optimized_width)
    encoder = load_model(model_path).encoder
    embedder = Embedder(encoder)
    original_sets = embedder(PIXELS)
    np.testing.assert_allclose(original_sets, encoder(PIXELS), atol=1e-5)
    kernel = encoder.backbone.networks[1].blocks[1].mlp_output.kernel
    kernel.assign(-kernel)
    sets = embedder(PIXELS[:1])
    assert np.abs(sets - original_sets[:1]).max() > 1e-3
    np.testing.assert_allclose(sets, encoder(PIXELS[:1]), atol=1e-5)


def test_embedder_traces_one_block_of_each_network(model_path, monkeypatch):
    encoder = load_model(model_path).encoder
    traced_blocks = []
    call_block = TransformerBlock.call

    def record_call(block, tokens, token_index=None):
        if token_index is None:
            traced_blocks.append(block)
        return call_block(block, tokens, token_index)

    monkeypatch.setattr(TransformerBlock, "call", record_call)
    Embedder(encoder)(PIXELS)
    assert [block.width for block in traced_blocks] == [WIDTH, SIGLIP_WIDTH]


def test_later_traces_have_no_nested_function(model_path):
    encoder = load_model(model_path).encoder
    Embedder(encoder)(PIXELS)
    graph = tf.function(encoder.encode_resized).get_concrete_function(tf.constant(PIXELS)).graph
    assert not graph.as_graph_def().library.function


def test_prediction_uses_bfloat16_on_a_device_that_has_it(model_path, embedding_cache, monkeypatch):
    monkeypatch.setattr(shared_blocks, "_MIN_OPTIMIZED_WIDTH", 1)
    monkeypatch.setattr(devices, "_get_compute_capabilities", lambda: [(9, 0)])
    monkeypatch.delenv(devices.PRECISION_VARIABLE)
    model = setfeat_tf.load(model_path)
    expected_sets = model.encoder(PIXELS)
    assert 1e-4 < np.abs(model.embed(PIXELS) - expected_sets).max() < 0.05
    # The cache must not return the rounded sets now.
    monkeypatch.setenv(devices.PRECISION_VARIABLE, "float32")
    np.testing.assert_allclose(setfeat_tf.load(model_path).embed(PIXELS), expected_sets, atol=1e-5)


def test_unknown_prediction_precision_is_rejected(monkeypatch):
    monkeypatch.setenv(devices.PRECISION_VARIABLE, "int8")
    with pytest.raises(UserError, match=r"must be auto or float32\. Received: SETFEAT_PREDICTION_PRECISION=int8"):
        devices.can_predict_in_bfloat16()
