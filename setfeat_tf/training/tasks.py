"""Tasks: the losses that a training phase minimizes."""

import math
from collections.abc import Mapping

import keras
import tensorflow as tf

from setfeat_tf.config.training import EpisodicConfig
from setfeat_tf.data.pipelines import Batch
from setfeat_tf.modeling.losses import EpisodeScores, score_episodes
from setfeat_tf.modeling.metrics import SetMetric

_INITIAL_TOP_LOGIT = 20.0  # The logit of two identical sets, when the scale is learned.


class Task(keras.layers.Layer):
    """Computes named losses from a batch and its sets. A step minimizes the sum of the losses of all its tasks.

    A subclass implements `compute_losses` with TensorFlow operations. Weights that it adds in its constructor are
    trained and checkpointed. Every name appears in TensorBoard.

    Example:
        >>> class NormPenalty(Task):
        ...     def compute_losses(self, batch, sets):
        ...         return {"norm": 0.01 * tf.reduce_mean(tf.square(sets))}
        >>> list(NormPenalty().compute_losses(None, tf.ones([2, 3, 4])))
        ['norm']
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name=name, dtype="float32")

    def compute_losses(self, batch: Batch, sets: tf.Tensor) -> Mapping[str, tf.Tensor]:
        """Returns scalar losses by name, each a mean over this replica's batch.

        Args:
            batch: The augmented images, their labels and, for episodes, the support masks.
            sets: The encoder's output for `batch.images`, float32 `[B, M, D]`.
        """
        raise NotImplementedError

    def compute_metrics(self, batch: Batch, sets: tf.Tensor) -> Mapping[str, tf.Tensor]:
        """Returns scalars by name that are logged but not minimized."""
        return {}

    def decay_weights(self, learning_rate: tf.Tensor) -> None:
        """Applies any weight decay beyond the optimizer's. It is called before each update."""


class ClassificationTask(Task):
    """Pretraining: one linear classifier of the base classes for each mapper, and their mean cross-entropy.

    Args:
        set_shape: The encoder's `(M, D)`.
        class_count: The number of base classes.
        weight_decay: Additional decoupled decay on the classifiers.
    """

    def __init__(self, set_shape: tuple[int, int], class_count: int, weight_decay: float = 0.0) -> None:
        super().__init__("heads")
        vector_count, dim = set_shape
        initializer = keras.initializers.RandomUniform(-1 / math.sqrt(dim), 1 / math.sqrt(dim))
        self.kernel = self.add_weight((vector_count, dim, class_count), initializer, name="kernel")
        self.bias = self.add_weight((vector_count, class_count), "zeros", name="bias")
        self._weight_decay = weight_decay

    def compute_losses(self, batch: Batch, sets: tf.Tensor) -> Mapping[str, tf.Tensor]:
        log_probabilities = tf.nn.log_softmax(self._compute_logits(sets))
        targets = tf.one_hot(batch.labels, log_probabilities.shape[-1])[:, None]
        return {"classification": -tf.reduce_mean(tf.reduce_sum(targets * log_probabilities, -1))}

    def compute_metrics(self, batch: Batch, sets: tf.Tensor) -> Mapping[str, tf.Tensor]:
        predictions = tf.argmax(tf.reduce_mean(self._compute_logits(sets), 1), -1, tf.int32)
        return {"accuracy": 100 * tf.reduce_mean(tf.cast(predictions == batch.labels, tf.float32))}

    def decay_weights(self, learning_rate: tf.Tensor) -> None:
        if self._weight_decay:
            self.kernel.assign(self.kernel * tf.exp(-self._weight_decay * learning_rate))

    def _compute_logits(self, sets: tf.Tensor) -> tf.Tensor:
        return tf.einsum("bmd,mdc->bmc", sets, self.kernel) + self.bias


class EpisodicTask(Task):
    """Episodic training: the set-metric loss.

    Args:
        config: The settings of the logits' scale.
        metric: The set similarity.
        set_shape: The encoder's `(M, D)`.
        ways: The number of classes in an episode.
    """

    def __init__(self, config: EpisodicConfig, metric: SetMetric, set_shape: tuple[int, int], ways: int) -> None:
        super().__init__("episode_loss")
        top_logit = config.top_logit or (_INITIAL_TOP_LOGIT if config.learn_scale else None)
        self._metric = metric
        self._ways = ways
        self._rescales_sets = bool(top_logit) and not metric.is_scale_invariant
        self._initial_scale = top_logit / (abs(metric.get_max_similarity(set_shape)) or 1) if top_logit else 1.0
        self.log_scale = self.add_weight((), "zeros", name="log_scale") if config.learn_scale else None

    def compute_losses(self, batch: Batch, sets: tf.Tensor) -> Mapping[str, tf.Tensor]:
        return {"set_metric": tf.reduce_mean(self._score_episodes(batch, sets).loss)}

    def compute_metrics(self, batch: Batch, sets: tf.Tensor) -> Mapping[str, tf.Tensor]:
        return {"accuracy": 100 * tf.reduce_mean(self._score_episodes(batch, sets).accuracy)}

    def _score_episodes(self, batch: Batch, sets: tf.Tensor) -> EpisodeScores:
        episodes = tf.reshape(sets, [*batch.labels.shape, *sets.shape[1:]])
        if self._rescales_sets:
            # At a mean squared norm of 1/2, a squared distance is about 1 - cosine.
            episodes = tf.math.l2_normalize(episodes, [1, 2, 3]) * math.sqrt(batch.labels.shape[1] / 2)
        scale = self._initial_scale if self.log_scale is None else self._initial_scale * tf.exp(self.log_scale)
        return score_episodes(self._metric, episodes, batch.labels, batch.support_masks, self._ways, scale)
