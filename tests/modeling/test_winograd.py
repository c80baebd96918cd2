import numpy as np
import pytest
import tensorflow as tf

from setfeat_tf.modeling import tiles
from setfeat_tf.modeling.convolution import ConvNorm
from setfeat_tf.modeling.winograd import convolve_3x3


def compute_outputs_and_gradients(convolution_fn, inputs, kernel):
    with tf.GradientTape() as tape:
        tape.watch([inputs, kernel])
        outputs = convolution_fn(inputs, kernel)
        loss = tf.sin(outputs)
    return outputs, *tape.gradient(loss, [inputs, kernel])


@pytest.mark.parametrize(
    ("shape", "is_batch_static"), [((3, 5, 7), True), ((3, 9, 4), False), ((1, 8, 8), False), ((2, 1, 2), True)]
)
def test_outputs_and_gradients_match_direct_convolution(shape, is_batch_static):
    rng = np.random.default_rng(0)
    inputs, kernel = rng.normal(size=(*shape, 4)), rng.normal(size=(3, 3, 4, 6)) / 6
    expected_results = compute_outputs_and_gradients(
        lambda inputs, kernel: tf.nn.conv2d(inputs, kernel, 1, "SAME"), tf.constant(inputs), tf.constant(kernel)
    )
    input_spec = tf.TensorSpec([shape[0] if is_batch_static else None, *inputs.shape[1:]])

    @tf.function(input_signature=[input_spec, tf.TensorSpec(kernel.shape)])
    def compute_results(inputs, kernel):
        return compute_outputs_and_gradients(convolve_3x3, inputs, kernel)

    for actual, expected in zip(compute_results(inputs, kernel), expected_results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5 * np.abs(expected).max())


def test_empty_batch_gives_empty_output():
    assert convolve_3x3(tf.zeros([0, 5, 7, 4]), tf.ones([3, 3, 4, 6])).shape == (0, 5, 7, 6)


@pytest.mark.parametrize("training", [False, True])
def test_wide_layer_uses_winograd_on_a_cpu_only_and_computes_the_same(training):
    inputs = tf.constant(np.random.default_rng(0).normal(size=(2, 6, 6, 96)), tf.float32)
    layer = ConvNorm(8, 3)
    layer.build(inputs.shape)
    layer.beta.assign(np.arange(8))
    outputs = {}
    for profile in (tiles.CPU, tiles.UNTILED):
        with tiles.use_profile(profile):
            function = tf.function(lambda inputs: layer(inputs, training=training)).get_concrete_function(inputs)
        has_direct_convolution = any(operation.type == "Conv2D" for operation in function.graph.get_operations())
        assert has_direct_convolution == (profile is tiles.UNTILED)
        outputs[profile] = function(inputs)
    np.testing.assert_allclose(*outputs.values(), atol=2e-4)
