"""Set-to-set metrics, which the loss, evaluation, prediction and serving all share."""

import abc
import re
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from setfeat_tf.config.model import MAX_MAPPERS, METRICS, validate_top_m
from setfeat_tf.errors import UserError

_REGISTRY_PACKAGE = "setfeat_tf.metrics"


class _MetricType(abc.ABCMeta):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return get_metric(*args, **kwargs) if cls is SetMetric else super().__call__(*args, **kwargs)


class SetMetric(metaclass=_MetricType):
    """The similarity of two sets: the negative of the paper's distance.

    `SetMetric("sum_min")` and `SetMetric("top_m", top_m=3)` return built-in metrics. To define another, subclass this
    class and implement `compute_similarity`. The subclass is added to Keras's registry under its `name`. A model file
    stores only that name and `get_config()`, so import the subclass before loading the model.

    Attributes:
        name: The value of the `metric` setting. Defaults to the class name in snake case.
        is_scale_invariant: If false, training rescales each episode's sets, so that logits stay in range.

    Example:
        >>> class MeanCosine(SetMetric):
        ...     def compute_similarity(self, queries, prototypes):
        ...         queries = tf.math.l2_normalize(tf.reduce_mean(queries, -2), -1)
        ...         prototypes = tf.math.l2_normalize(tf.reduce_mean(prototypes, -2), -1)
        ...         return tf.matmul(queries, prototypes, transpose_b=True)
        >>> SetMetric("mean_cosine")(tf.ones([4, 10, 64]), tf.ones([5, 10, 64])).shape
        TensorShape([4, 5])
    """

    name: ClassVar[str]
    is_scale_invariant: ClassVar[bool] = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.name = vars(cls).get("name") or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()
        if cls.name in METRICS and cls.__module__ != __name__:
            raise UserError(f"The metric name {cls.name!r} is built in. Give {cls.__name__} another `name`.")
        keras.saving.register_keras_serializable(_REGISTRY_PACKAGE, cls.name)(cls)

    def __call__(self, queries: tf.Tensor, prototypes: tf.Tensor) -> tf.Tensor:
        """Calls `compute_similarity` on tensors or arrays."""
        return self.compute_similarity(tf.convert_to_tensor(queries), tf.convert_to_tensor(prototypes))

    @abc.abstractmethod
    def compute_similarity(self, queries: tf.Tensor, prototypes: tf.Tensor) -> tf.Tensor:
        """Compares every query with every prototype, using differentiable TensorFlow operations.

        Args:
            queries: Float32 `[..., Q, M, D]`.
            prototypes: Float32 `[..., N, M, D]`, with the same leading axes.

        Returns:
            `[..., Q, N]`, larger for more similar sets.
        """

    def get_max_similarity(self, set_shape: tuple[int, int]) -> float:
        """Returns the similarity of a set of unit vectors to itself. It sets the scale of the logits."""
        vectors = np.random.default_rng(0).standard_normal((1, *set_shape), np.float32)
        vectors /= np.linalg.norm(vectors, axis=-1, keepdims=True)
        with tf.init_scope():
            return round(float(self(vectors, vectors)[0, 0]), 3)

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor's arguments as JSON values. Defaults to the instance's public attributes."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> SetMetric:
        """Builds the metric from the result of `get_config`."""
        return cls(**config)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and repr(other) == repr(self)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.get_config().items())
        return f"{self.name}({arguments})" if arguments else self.name


class SumMin(SetMetric):
    """The sum, over the query's vectors, of the cosine to the nearest prototype vector."""

    def compute_similarity(self, queries: tf.Tensor, prototypes: tf.Tensor) -> tf.Tensor:
        return _sum_cosines(_compute_nearest_cosines(queries, prototypes))


class TopM(SetMetric):
    """The sum of the `top_m` largest terms of `SumMin`."""

    def __init__(self, top_m: int | None = None) -> None:
        validate_top_m(self.name, top_m, MAX_MAPPERS)
        self.top_m = top_m

    def compute_similarity(self, queries: tf.Tensor, prototypes: tf.Tensor) -> tf.Tensor:
        return _sum_cosines(tf.math.top_k(_compute_nearest_cosines(queries, prototypes), self.top_m).values)


class MinMin(SetMetric):
    """The cosine of the nearest pair of vectors."""

    def compute_similarity(self, queries: tf.Tensor, prototypes: tf.Tensor) -> tf.Tensor:
        return _sum_cosines(tf.reduce_max(_compute_nearest_cosines(queries, prototypes), -1, keepdims=True))


class MatchSum(SetMetric):
    """The sum, over mappers, of the cosine between that mapper's two vectors."""

    def compute_similarity(self, queries: tf.Tensor, prototypes: tf.Tensor) -> tf.Tensor:
        return _compute_inner_products(tf.math.l2_normalize(queries, [-1]), tf.math.l2_normalize(prototypes, [-1]))


class Concat(SetMetric):
    """The cosine of the two sets, each concatenated into one vector."""

    def compute_similarity(self, queries: tf.Tensor, prototypes: tf.Tensor) -> tf.Tensor:
        axes = [-2, -1]
        return _compute_inner_products(tf.math.l2_normalize(queries, axes), tf.math.l2_normalize(prototypes, axes))


class Euclidean(SetMetric):
    """The negative squared distance of the concatenated sets, as in ProtoNet."""

    is_scale_invariant = False

    def compute_similarity(self, queries: tf.Tensor, prototypes: tf.Tensor) -> tf.Tensor:
        query_norms = tf.reduce_sum(tf.square(queries), [-2, -1])
        prototype_norms = tf.reduce_sum(tf.square(prototypes), [-2, -1])
        return 2 * _compute_inner_products(queries, prototypes) - query_norms[..., None] - prototype_norms[..., None, :]


def get_metric(name: str | SetMetric = "sum_min", top_m: int | None = None, **config: Any) -> SetMetric:
    """Returns the metric registered as `name`, built from `top_m` and `config`. An instance is returned as it is.

    Raises:
        UserError: If no metric has that name, or the arguments do not suit it.
    """
    if isinstance(name, SetMetric):
        return name
    metric_type = keras.saving.get_registered_object(f"{_REGISTRY_PACKAGE}>{name}")
    if metric_type is None:
        raise UserError(
            f"`metric` must be one of {', '.join(METRICS)}, or a SetMetric subclass that is already imported "
            f"(commands take `import_files`). Received: metric={name}"
        )
    if name in METRICS:
        validate_top_m(name, top_m, MAX_MAPPERS)
    if top_m is not None:
        config["top_m"] = top_m
    try:
        return metric_type.from_config(config)
    except TypeError as error:
        raise UserError(f"Metric {name!r} cannot be built from {config}: {error}") from error


def serialize_metric(metric: SetMetric) -> dict[str, Any]:
    """Returns the keyword arguments from which `get_metric` builds an equal metric."""
    return {"name": metric.name, **metric.get_config()}


def _compute_nearest_cosines(queries: tf.Tensor, prototypes: tf.Tensor) -> tf.Tensor:
    """Returns `[..., N, Q, M]`: the cosine of each query vector to the nearest vector of each prototype."""
    queries = tf.math.l2_normalize(queries, [-1])
    prototypes = tf.math.l2_normalize(prototypes, [-1])
    # A maximum over an outer axis is many times faster than over a short inner one.
    return tf.reduce_max(tf.einsum("...njd,...qid->...jnqi", prototypes, queries), -4)


def _sum_cosines(cosines: tf.Tensor) -> tf.Tensor:
    """Reduces `[..., N, Q, K]` to `[..., Q, N]`."""
    return tf.linalg.matrix_transpose(tf.reduce_sum(cosines, -1))


def _compute_inner_products(queries: tf.Tensor, prototypes: tf.Tensor) -> tf.Tensor:
    return tf.einsum("...qmd,...nmd->...qn", queries, prototypes)
