"""Writes a tiny DINOv2 with random weights, in the format of Hugging Face transformers."""

import json
import math
from pathlib import Path

import numpy as np
import safetensors.numpy

WIDTH = 32
BLOCK_COUNT = 5
PATCH_SIZE = 14
IMAGE_SIZE = 56


def write_tiny_vit(directory, seed=0):
    """Writes config.json and model.safetensors, and returns `directory`. The model's sets are `[4, WIDTH]`."""
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    config = {
        "model_type": "dinov2",
        "hidden_size": WIDTH,
        "num_hidden_layers": BLOCK_COUNT,
        "num_attention_heads": 2,
        "mlp_ratio": 2,
        "patch_size": PATCH_SIZE,
        "image_size": IMAGE_SIZE,
        "layer_norm_eps": 1e-6,
    }
    (directory / "config.json").write_text(json.dumps(config))
    safetensors.numpy.save_file(_create_weights(seed), directory / "model.safetensors", {"format": "pt"})
    return directory


def _create_weights(seed):
    random_state = np.random.RandomState(seed)  # Its stream is frozen, and recorded outputs depend on it.
    weights = {}

    def add_weight(name, shape, std, mean=0.0):
        weights[name] = random_state.normal(mean, std, shape).astype(np.float32)

    def add_dense(name, *shape):
        add_weight(f"{name}.weight", shape, 1 / math.sqrt(math.prod(shape[1:])))
        add_weight(f"{name}.bias", shape[:1], 0.1)

    def add_norm(name):
        add_weight(f"{name}.weight", [WIDTH], 0.1, mean=1.0)
        add_weight(f"{name}.bias", [WIDTH], 0.1)

    add_weight("embeddings.cls_token", [1, 1, WIDTH], 0.1)
    add_weight("embeddings.mask_token", [1, WIDTH], 0.1)
    add_weight("embeddings.position_embeddings", [1, 1 + (IMAGE_SIZE // PATCH_SIZE) ** 2, WIDTH], 0.2)
    add_dense("embeddings.patch_embeddings.projection", WIDTH, 3, PATCH_SIZE, PATCH_SIZE)
    for index in range(BLOCK_COUNT):
        prefix = f"encoder.layer.{index}"
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            add_dense(f"{prefix}.attention.{name}", WIDTH, WIDTH)
        add_dense(f"{prefix}.mlp.fc1", 2 * WIDTH, WIDTH)
        add_dense(f"{prefix}.mlp.fc2", WIDTH, 2 * WIDTH)
        for number in (1, 2):
            add_norm(f"{prefix}.norm{number}")
            add_weight(f"{prefix}.layer_scale{number}.lambda1", [WIDTH], 0.1, mean=0.5)
    add_norm("layernorm")
    return weights
