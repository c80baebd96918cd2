import numpy as np
import pytest
import tensorflow as tf

from setfeat_tf.artifacts.named_models import load_model
from setfeat_tf.modeling.backbones import shared_blocks
from setfeat_tf.modeling.backbones.transformer_layers import TransformerBlock
from setfeat_tf.modeling.embedder import Embedder
from tests.helpers.fixtures import create_image
from tests.helpers.tiny_vit import IMAGE_SIZE, write_tiny_two_network_model

PIXELS = np.stack([create_image(class_index, 0, (IMAGE_SIZE, IMAGE_SIZE)) for class_index in range(3)])


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return write_tiny_two_network_model(tmp_path_factory.mktemp("two_networks"))


@pytest.mark.parametrize("min_compiled_width", [1, 10_000])
def test_embedder_matches_an_eager_call_after_the_weights_change(model_path, min_compiled_width, monkeypatch):
    monkeypatch.setattr(shared_blocks, "_MIN_COMPILED_WIDTH", min_compiled_width)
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
    assert traced_blocks == [network.blocks[0] for network in encoder.backbone.networks]


def test_later_traces_have_no_nested_function(model_path):
    encoder = load_model(model_path).encoder
    Embedder(encoder)(PIXELS)
    graph = tf.function(encoder.encode_resized).get_concrete_function(tf.constant(PIXELS)).graph
    assert not graph.as_graph_def().library.function
