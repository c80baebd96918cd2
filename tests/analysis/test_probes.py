import keras
import numpy as np
import tensorflow as tf

from setfeat_tf.analysis import probes
from setfeat_tf.modeling.encoder import SetEncoder


def test_saliency_is_nonzero_only_at_pixels_that_a_vector_reads():
    query_images, support_images = np.random.default_rng(0).uniform(1, 255, (2, 3, 4, 4, 3))

    def select_two_pixels(pixels):
        return tf.stack([pixels[:, 0, 1], pixels[:, 3, 2]], 1)

    saliency = probes.compute_saliency(select_two_pixels, query_images, support_images)
    assert np.argwhere(saliency[:, 1]).tolist() == [[0, 0, 1], [1, 3, 2]]


def test_attention_heatmap_of_tokens_omits_prefix_token():
    inputs = keras.Input((16, 16, 3))
    patches = keras.layers.Reshape((16, 8))(keras.layers.Conv2D(8, 4, 4)(inputs))
    tokens = keras.layers.ZeroPadding1D((1, 0))(patches)
    encoder = SetEncoder(keras.Model(inputs, tokens), layout=(2,), image_size=16)
    query_kernel = encoder.mappers[0].query_dense.kernel
    query_kernel.assign(np.random.default_rng(0).normal(size=query_kernel.shape))
    images = np.random.default_rng(0).integers(0, 256, (3, 16, 16, 3), np.uint8)
    _, (attention_weights,) = encoder(images, return_attention=True)
    expected = np.mean(attention_weights, 2)[:, 1, 1:].reshape(3, 4, 4)
    heatmaps = probes.compute_attention_heatmaps(encoder, images)
    assert list(heatmaps) == ["1a", "1b"]
    np.testing.assert_allclose(heatmaps["1b"], expected, atol=1e-5)
