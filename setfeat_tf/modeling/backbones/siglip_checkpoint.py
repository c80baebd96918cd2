"""Builds SigLIP's image tower from a checkpoint, and describes its text tower."""

import dataclasses
import functools
import hashlib
import logging
from typing import Any

import numpy as np

from setfeat_tf.modeling.backbones.backbone import TextSource
from setfeat_tf.modeling.backbones.checkpoint import (
    Checkpoint,
    WeightSource,
    list_layer_weights,
    list_projection_weights,
    remove_batch_axis,
)
from setfeat_tf.modeling.backbones.preprocessor_config import read_preprocessing
from setfeat_tf.modeling.backbones.siglip import SiglipBackbone
from setfeat_tf.modeling.backbones.transformer_layers import AttentionPooling, TransformerBlock
from setfeat_tf.modeling.preprocessing import Preprocessing
from setfeat_tf.modeling.tokenizer import TOKENIZER_LOADERS, find_tokenizer

TOKEN_TABLE_NAME = "text_model.embeddings.token_embedding.weight"
_CHECKSUM_ROW_COUNT = 4
_PIXEL_CENTER = (127.5, 127.5, 127.5)
# A checkpoint omits the values that equal these defaults of transformers.
_DEFAULT_TOWER_CONFIG = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu_pytorch_tanh",
}
_DEFAULT_IMAGE_CONFIG = {**_DEFAULT_TOWER_CONFIG, "image_size": 224, "patch_size": 16}
_DEFAULT_TEXT_CONFIG = {**_DEFAULT_TOWER_CONFIG, "vocab_size": 32000, "max_position_embeddings": 64}
_REQUIRED_IMAGE_CONFIG = {"num_channels": 3, "vision_use_head": True}
_MLP_LAYERS = {"mlp_hidden": "mlp.fc1", "mlp_output": "mlp.fc2"}
_POOLING_LAYERS = {"attention_output": "attention.out_proj", "mlp_norm": "layernorm", **_MLP_LAYERS}
_BLOCK_LAYERS = {
    "attention_norm": "layer_norm1",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "attention_output": "self_attn.out_proj",
    "mlp_norm": "layer_norm2",
    **_MLP_LAYERS,
}
logger = logging.getLogger(__name__)


def load_siglip(checkpoint: Checkpoint, dtype: Any, preprocessing_overrides: dict[str, Any]) -> SiglipBackbone:
    """Builds the image tower in `checkpoint`. The other arguments are those of `load_pretrained_backbone`."""
    # The config of an image tower that was saved alone has no `vision_config`.
    config = {**_DEFAULT_IMAGE_CONFIG, **(checkpoint.config.get("vision_config") or checkpoint.config)}
    checkpoint.require_config(_REQUIRED_IMAGE_CONFIG, config)
    architecture = checkpoint.parse_architecture(config, has_layer_scale=False)
    checkpoint.check_block_count("encoder.layers", architecture.block_count)
    default = Preprocessing(config["image_size"], _PIXEL_CENTER, _PIXEL_CENTER, resize_size=config["image_size"])
    preprocessing = read_preprocessing(checkpoint.directory, default, preprocessing_overrides)
    # SigLIP is trained on one grid. On a smaller one, it reads its own positions better than mixtures of them.
    architecture = dataclasses.replace(architecture, selects_positions=preprocessing.image_size < config["image_size"])
    backbone = SiglipBackbone(architecture, preprocessing, _find_text_source(checkpoint), dtype=dtype)
    checkpoint.load_weights(
        [
            WeightSource(backbone.embedding.positions, "embeddings.position_embedding.weight"),
            *list_projection_weights(backbone.embedding, "embeddings.patch_embedding"),
            *list_layer_weights(backbone, "", {"final_norm": "post_layernorm"}),
            *_list_pooling_weights(backbone.pooling),
        ]
    )
    for index, block in enumerate(backbone.blocks):
        load_block(checkpoint, block, f"encoder.layers.{index}.")
    return backbone


def load_block(checkpoint: Checkpoint, block: TransformerBlock, prefix: str) -> None:
    """Assigns the tensors whose names start with `prefix` to `block`, which belongs to either tower."""
    checkpoint.load_weights(list_layer_weights(block, prefix, _BLOCK_LAYERS))


def get_text_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the config of the text tower, with its defaults."""
    return {**_DEFAULT_TEXT_CONFIG, **(checkpoint.config.get("text_config") or {})}


def compute_text_checksum(checkpoint: Checkpoint) -> str:
    """Returns a digest of the text tower's last projection, which any training of the tower changes."""
    rows = checkpoint.read_rows("text_model.head.weight", range(_CHECKSUM_ROW_COUNT))
    return hashlib.sha256(rows.tobytes()).hexdigest()[:16]


def _find_text_source(checkpoint: Checkpoint) -> TextSource | None:
    if TOKEN_TABLE_NAME not in checkpoint.get_tensor_names():
        return None
    if not find_tokenizer(checkpoint.directory):
        logger.warning(
            "%s has none of %s, so class names are not used.", checkpoint.source, ", ".join(TOKENIZER_LOADERS)
        )
        return None
    return TextSource(checkpoint.source, compute_text_checksum(checkpoint))


def _list_pooling_weights(pooling: AttentionPooling) -> list[WeightSource]:
    sources = [WeightSource(pooling.probe, "head.probe", remove_batch_axis)]
    for index, layer in enumerate((pooling.query, pooling.key, pooling.value)):
        select_projection = functools.partial(_select_projection, index)
        sources.append(WeightSource(layer.kernel, "head.attention.in_proj_weight", select_projection))
        sources.append(WeightSource(layer.bias, "head.attention.in_proj_bias", select_projection))
    return sources + list_layer_weights(pooling, "head.", _POOLING_LAYERS)


def _select_projection(index: int, stacked: np.ndarray) -> np.ndarray:
    """Returns the query's, key's or value's part of a tensor of `torch.nn.MultiheadAttention`, transposed."""
    return np.split(stacked, 3)[index].T
