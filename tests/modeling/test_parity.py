"""The encoder against features and gradients recorded from the authors' code."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from setfeat_tf.config.model import Architecture
from setfeat_tf.modeling import tiles
from setfeat_tf.modeling.encoder import SetEncoder
from setfeat_tf.modeling.mappers import LinearMappers

WIDTHS = (6, 8, 10, 12)
CASES = {
    "conv4_linear": Architecture("plain", WIDTHS, "linear"),
    "conv4_convolutional": Architecture("plain", WIDTHS, "convolutional"),
    "resnet12_convolutional": Architecture("residual", WIDTHS, "convolutional_residual"),
}
PATHS = {
    "cpu": (tiles.CPU, False),
    "row_chunks": (dataclasses.replace(tiles.CPU, max_scores=20_000), False),
    "gpu_xla": (tiles.GPU, True),
    "gpu_xla_tiles": (dataclasses.replace(tiles.GPU, max_scores=300_000), True),
}


def pair_variables(encoder, stored, prefix):
    """Yields each variable of the encoder with its array under `prefix`."""

    def get_array(name):
        return stored[f"{prefix}/{name}"]

    def pair_convolution(layer, kernel, norm):
        for variable in layer.weights if prefix == "weights" else layer.trainable_weights:
            yield variable, get_array(f"{kernel if variable.name in ('kernel', 'bias') else norm}/{variable.name}")

    for stage in encoder.backbone.stages:
        for name in ("conv1", "conv2", "conv3", "skip"):
            if hasattr(stage, name):
                kernel, norm = ("skip_conv", "skip_bn") if name == "skip" else (name, f"bn{name[-1]}")
                yield from pair_convolution(getattr(stage, name), f"{stage.name}/{kernel}", f"{stage.name}/{norm}")
    for mapper_count, mappers in enumerate(encoder.mappers, 1):
        scope = f"mapper{mapper_count}"
        if isinstance(mappers, LinearMappers):
            kernels = [get_array(f"{scope}/{name}/kernel") for name in ("query", "key", "value")]
            yield from (
                (variable, get_array(f"{scope}/layer_norm/{variable.name}")) for variable in mappers.norm.weights
            )
        else:
            kernels = [get_array(f"{scope}/query/kernel"), *np.split(get_array(f"{scope}/key_value/kernel"), 2, -1)]
            yield from pair_convolution(mappers.query_mix, f"{scope}/query_depthwise", f"{scope}/query_bn")
            yield from pair_convolution(mappers.key_mix, f"{scope}/key_value_depthwise", f"{scope}/key_value_bn")
            if mappers.skip:
                yield from pair_convolution(mappers.skip, f"{scope}/residual_conv", f"{scope}/residual_bn")
            for variable in (mappers.gamma, mappers.beta):
                yield (
                    variable,
                    np.stack([get_array(f"{scope}/layer_norm{head}/{variable.name}") for head in range(mapper_count)]),
                )
        for dense, kernel in zip((mappers.query_dense, mappers.key_dense, mappers.value_dense), kernels):
            yield dense.kernel, kernel.reshape(dense.kernel.shape)


@pytest.mark.parametrize(
    ("case", "path"),
    [
        *((case, path) for case in CASES for path in ("cpu", "row_chunks")),
        pytest.param("conv4_linear", "gpu_xla", marks=[pytest.mark.gpu, pytest.mark.slow]),
        pytest.param("conv4_convolutional", "gpu_xla", marks=[pytest.mark.gpu, pytest.mark.slow]),
        pytest.param("resnet12_convolutional", "gpu_xla", marks=pytest.mark.gpu),
        pytest.param("conv4_linear", "gpu_xla_tiles", marks=pytest.mark.gpu),
    ],
)
def test_features_and_gradients_match_the_authors(case, path):
    stored = np.load(Path(__file__).parent / "reference" / f"{case}.npz")
    encoder = SetEncoder(CASES[case], image_size=44, pixel_mean=(0, 0, 0), pixel_std=(1, 1, 1))
    weights = list(pair_variables(encoder, stored, "weights"))
    assert len(weights) == len(encoder.weights)
    for variable, value in weights:
        variable.assign(value)
    variables, expected_gradients = zip(*pair_variables(encoder, stored, "gradients"))
    profile, uses_xla = PATHS[path]

    @tf.function(jit_compile=uses_xla)
    def compute_features_and_gradients(images):
        inference = encoder(images)
        with tf.GradientTape() as tape:
            training = encoder(images, training=True)
            total = tf.reduce_sum(training * stored["cotangent"])
        return inference, training, tape.gradient(total, list(variables))

    with tiles.use_profile(profile):
        inference, training, gradients = compute_features_and_gradients(tf.constant(stored["images"]))
    for actual, name in ((inference, "features_inference"), (training, "features_training")):
        np.testing.assert_allclose(actual, stored[name], rtol=0, atol=1e-4 * np.abs(stored[name]).max())
    # Some gradients are zero in exact arithmetic, such as that of a bias before batch normalization. The recorded
    # values are then float32 rounding errors of sums as large as the largest gradient.
    rounding_error = 1e-5 * max(np.abs(gradient).max() for gradient in expected_gradients)
    for variable, actual, expected in zip(variables, gradients, expected_gradients):
        scale = np.abs(expected).max()
        tolerance = 1e-3 * scale if scale > rounding_error else rounding_error
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, err_msg=variable.path)
