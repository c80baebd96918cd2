import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageEnhance
from scipy import ndimage

from setfeat_tf.data import augmentation
from setfeat_tf.data.augmentation import RANDOM_VALUE_COUNT, Augmenter
from tests.helpers.fixtures import create_image

NOISE = np.random.default_rng(0).uniform(0, 255, (1, 40, 40, 3)).astype(np.float32)


@pytest.mark.parametrize("size", [8, 25, 64])
def test_crop_matches_pillow_with_antialiasing(size):
    top, left, height, width = (tf.constant([value]) for value in (0.1, 0.25, 0.8, 0.7))
    actual = augmentation.resample_boxes(tf.constant(NOISE), top, left, height, width, size)
    expected = Image.fromarray(NOISE[0, ..., 1]).resize((size, size), Image.Resampling.BILINEAR, (10, 4, 38, 36))
    np.testing.assert_allclose(actual[0, ..., 1], expected, atol=0.01)


@pytest.mark.parametrize(
    ("index", "enhancer"), list(enumerate([ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color]))
)
def test_color_jitter_matches_pillow(index, enhancer):
    image = create_image(0, 0)
    random_values = np.where(np.arange(3) == index, 0, 0.5).astype(np.float32)[None]
    actual = augmentation.jitter_colors(tf.cast(image[None], tf.float32), random_values, 0.4)
    # Pillow rounds the gray image and truncates the result.
    np.testing.assert_allclose(actual[0], enhancer(Image.fromarray(image)).enhance(0.6), atol=1.5)


def test_drawing_rotation_matches_scipy():
    random_values = tf.constant([[1.0, 0.5, 0.5, 0.5, 0.5, 0.5]])
    actual = augmentation.warp_randomly(tf.constant(NOISE), random_values, 40, 40)
    expected = ndimage.rotate(NOISE[0], 12, reshape=False, order=1, mode="nearest")
    np.testing.assert_allclose(actual[0], expected, atol=0.01)


def test_neutral_random_values_keep_the_image():
    images = create_image(0, 0, (18, 18))[None]
    random_values = tf.fill([1, RANDOM_VALUE_COUNT], 0.5)
    for kind in ("drawing", "none"):
        np.testing.assert_allclose(Augmenter(kind, 16)(images, random_values, 16), images[:, 1:17, 1:17], atol=0.01)
    np.testing.assert_allclose(
        Augmenter("photo", 18, 1.0, 0.4)(images, random_values, 18), images[:, :, ::-1], atol=0.01
    )
    np.testing.assert_allclose(Augmenter("photo", 18, allow_flip=False)(images, random_values, 18), images, atol=0.01)
