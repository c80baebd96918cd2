import json
import shutil

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from setfeat_tf.artifacts.named_models import load_model
from setfeat_tf.errors import CorruptFileError, UserError
from setfeat_tf.modeling import text_tower
from setfeat_tf.modeling.backbones.factory import create_backbone
from setfeat_tf.modeling.tokenizer import tokenize_texts
from tests.helpers.tiny_vit import SIGLIP_WIDTH, TOKEN_COUNT, write_tiny_siglip, write_tiny_vit
from tests.modeling.reference import record_siglip
from tests.modeling.reference.record_dinov2 import assert_matches_transformers
from tests.modeling.reference.record_siglip import REFERENCE_PATH, TEXTS


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A checkpoint with the first SigLIP's tokenizer. test_default_model.py checks SigLIP 2's."""
    directory = write_tiny_siglip(tmp_path_factory.mktemp("siglip"))
    (directory / "tokenizer.model").rename(directory / "spiece.model")
    return directory


@pytest.fixture(scope="module")
def model(directory):
    return load_model(directory)


def test_image_tower_matches_transformers(model):
    assert_matches_transformers(model.encoder.backbone, record_siglip, "tiny", 1e-4)


def test_smaller_image_size_selects_the_nearest_positions(directory):
    architecture = create_backbone(directory).architecture
    assert not architecture.selects_positions
    grid_size = architecture.position_grid_size
    smaller_grid_size = grid_size - 2
    backbone = create_backbone(directory, image_size=smaller_grid_size * architecture.patch_size)
    embedding = type(backbone).from_config(backbone.get_config()).embedding
    embedding.positions.assign(np.arange(grid_size**2)[:, None].repeat(SIGLIP_WIDTH, 1))
    tokens = embedding(np.zeros((1, *[backbone.preprocessing.image_size] * 2, 3), np.float32))
    index_grid = Image.fromarray(np.arange(grid_size**2, dtype=np.uint8).reshape(grid_size, grid_size))
    expected_indices = index_grid.resize((smaller_grid_size, smaller_grid_size), Image.Resampling.NEAREST)
    np.testing.assert_array_equal(tokens[0, :, 0], np.ravel(expected_indices))


def test_text_tower_matches_transformers_across_passes(model, directory, monkeypatch):
    reference = np.load(REFERENCE_PATH)
    token_ids = tokenize_texts(directory / "spiece.model", TEXTS, TOKEN_COUNT)
    np.testing.assert_array_equal(token_ids, reference["tiny_token_ids"])
    monkeypatch.setattr(text_tower, "_TEXTS_PER_PASS", 3)
    monkeypatch.setattr(text_tower, "_BATCH_SIZE", 2)
    np.testing.assert_allclose(model.embed_texts(TEXTS * 2), np.tile(reference["tiny_text"], (2, 1)), atol=1e-5)
    assert model.embed_texts([]).shape == (0, SIGLIP_WIDTH)


def test_cached_texts_do_not_load_the_tower(model, embedding_cache, monkeypatch):
    model.embed_texts(["a dog"])
    expected = model.embed_texts(["a cat", "a dog", "a name that is not UTF-8: \udce9"])
    monkeypatch.delattr(text_tower, "TextTower")
    np.testing.assert_array_equal(model.embed_texts(["A Dog", "a cat"]), expected[[1, 0]])


def test_json_tokenizer_is_truncated_and_padded_after_its_end_token(tmp_path):
    padding = {"strategy": {"Fixed": 64}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<pad>"}
    vocabulary = {"<pad>": 0, "<eos>": 1, "a": 2, "cat": 3}
    tokenizer_config = {
        "version": "1.0",
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "a"},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "padding": padding,
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer_config))
    token_ids = tokenize_texts(tmp_path / "tokenizer.json", ["A Cat", "cat " * 9], 4)
    assert token_ids.tolist() == [[2, 3, 1, 0], [3, 3, 3, 1]]


@pytest.mark.parametrize("file_name", ["tokenizer.model", "tokenizer.json"])
@pytest.mark.parametrize("contents", [b"", b"version https://git-lfs"])
def test_corrupt_tokenizer_is_named(tmp_path, file_name, contents):
    (tmp_path / file_name).write_bytes(contents)
    with pytest.raises(CorruptFileError, match=file_name):
        tokenize_texts(tmp_path / file_name, ["a cat"], 4)


def test_bfloat16_image_tower_saved_alone_loads_without_text(model, directory, tmp_path):
    weights = {
        name.removeprefix("vision_model."): array.astype(ml_dtypes.bfloat16)
        for name, array in safetensors.numpy.load_file(directory / "model.safetensors").items()
        if name.startswith("vision_model.")
    }
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    config = json.loads((directory / "config.json").read_text())["vision_config"]
    (tmp_path / "config.json").write_text(json.dumps({**config, "model_type": "siglip_vision_model"}))
    image_model = load_model(tmp_path)
    assert not image_model.has_text_tower
    expected_weights = [weight.astype(ml_dtypes.bfloat16) for weight in model.encoder.backbone.get_weights()]
    np.testing.assert_equal(image_model.encoder.backbone.get_weights(), expected_weights)


def test_checkpoint_without_tokenizer_says_that_names_are_unused(tmp_path, caplog):
    (write_tiny_siglip(tmp_path) / "tokenizer.model").unlink()
    assert create_backbone(tmp_path).text_source is None
    assert "class names are not used" in caplog.text


def test_replaced_or_deleted_text_tower_is_rejected(tmp_path):
    model = load_model(write_tiny_siglip(tmp_path / "siglip"))
    write_tiny_siglip(tmp_path / "siglip", seed=1)
    with pytest.raises(UserError, match="`use_names=False`.*has changed"):
        model.embed_texts(["a cat"])
    shutil.rmtree(tmp_path / "siglip")
    with pytest.raises(UserError, match="`use_names=False`.*siglip has no"):
        model.embed_texts(["a cat"])


def test_model_without_text_tower_rejects_texts(tmp_path):
    with pytest.raises(UserError, match="no text tower"):
        load_model(write_tiny_vit(tmp_path)).embed_texts(["a cat"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "relu"}, "hidden_act='relu'"),
        ({"vision_use_head": False}, "vision_use_head=False"),
        ({"num_attention_heads": 5}, "num_attention_heads=5"),
        ({"intermediate_size": "96"}, "intermediate_size='96'"),
        ({"num_hidden_layers": 2}, "more than 2 blocks"),
    ],
)
def test_unsupported_config_is_rejected(tmp_path, changes, message):
    path = write_tiny_siglip(tmp_path) / "config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config | {"vision_config": config["vision_config"] | changes}))
    with pytest.raises(UserError, match=message):
        create_backbone(tmp_path)
