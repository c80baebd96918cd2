"""Statistics that show whether the mappers of an encoder differ from each other."""

import numpy as np
import tensorflow as tf

from setfeat_tf.modeling.encoder import SetEncoder

_MAX_PARTNERS = 16  # Each image is matched with at most this many others, so the cost is linear in the image count.
_PATCH_LIMIT = 2048  # Attention weights are quadratic in the position count. 84-pixel images are below this limit.
_UNIFORM_TOLERANCE = 1e-5


def count_matches(sets: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Counts the vector pairs that sum-min selects between different images of one class.

    Args:
        sets: Float `[N, M, D]`.
        labels: The class of each image, `[N]`.

    Returns:
        Integer `[M, M]`. Entry `[i, j]` counts how often vector j of another image is the nearest to vector i.
    """
    vector_count = sets.shape[1]
    counts = np.zeros((vector_count, vector_count), np.int64)
    for label in np.unique(labels):
        class_sets = normalize_vectors(sets[labels == label])
        for shift in range(1, min(len(class_sets), _MAX_PARTNERS + 1)):
            cosines = class_sets @ np.roll(class_sets, shift, 0).swapaxes(1, 2)
            np.add.at(counts, (np.arange(vector_count), cosines.argmax(-1)), 1)
    return counts


def compute_off_diagonal_fraction(sets: np.ndarray, labels: np.ndarray) -> float:
    """Returns the fraction of `count_matches` that pairs two different mappers. At 0, sum-min equals match-sum."""
    counts = count_matches(sets, labels)
    return float((counts.sum() - counts.trace()) / max(1, counts.sum()))


def compute_received_attention(encoder: SetEncoder, pixels: np.ndarray) -> dict[str, np.ndarray]:
    """Computes the mean attention weight that each position receives from all positions.

    The encoder runs eagerly, so repeated calls trace nothing. Call this function outside `strategy.run`.

    Args:
        encoder: The encoder.
        pixels: A few RGB images, `[B, size, size, 3]`. They are center-cropped to the encoder's `image_size`.

    Returns:
        Float32 `[B, mappers, positions]` for each backbone output that has mappers, by output name.
    """
    names = [output.name for output, count in zip(encoder.backbone.get_outputs(), encoder.layout) if count]
    received: dict[str, list[np.ndarray]] = {name: [] for name in names}
    for image in encoder.preprocessing.crop_center(pixels):
        batch = tf.cast(image[None], tf.float32)
        _, attention_weights = encoder(batch, return_attention=True, patch_limit=_PATCH_LIMIT)
        for name, weights in zip(names, attention_weights):
            received[name].append(tf.reduce_mean(tf.cast(weights[0], tf.float32), 1).numpy())
    return {name: np.stack(arrays) for name, arrays in received.items()}


def compute_attention_correlation(encoder: SetEncoder, pixels: np.ndarray) -> dict[str, float]:
    """Computes the Pearson correlation of the received attention, averaged over images and pairs of mappers.

    The arguments are those of `compute_received_attention`.

    Returns:
        The correlation for each backbone output that has 2 or more mappers, by output name. Uniform attention has a
        correlation of 1 with uniform attention, and of 0 with any other.
    """
    if max(encoder.layout) < 2:
        return {}
    received = compute_received_attention(encoder, pixels)
    return {name: _compute_mean_correlation(values) for name, values in received.items() if values.shape[1] > 1}


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Returns `vectors` with unit length along the last axis. A zero vector stays zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def _compute_mean_correlation(received: np.ndarray) -> float:
    is_uniform = np.ptp(received, -1) <= _UNIFORM_TOLERANCE * received.max(-1)
    deviations = received - received.mean(-1, np.float64, keepdims=True)
    unit_deviations = normalize_vectors(np.where(is_uniform[..., None], 0, deviations))
    first, second = np.triu_indices(received.shape[1], 1)
    correlations = (unit_deviations @ unit_deviations.swapaxes(1, 2))[:, first, second]
    return float(np.where(is_uniform[:, first] & is_uniform[:, second], 1, correlations).mean())
