"""The optimizers and learning rate schedules."""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from setfeat_tf.runtime import devices

_UPDATE_RMS = 0.2  # About that of Adam's updates, so that one learning rate and one weight decay suit both.
_SGD_MOMENTUM = 0.9
_WARMUP_FRACTION = 0.03
_STEP_DECAY_EPOCHS = 30
_STEP_DECAY_FACTOR = 0.2


@dataclasses.dataclass(frozen=True)
class LearningRateSchedule:
    """A learning rate as a function of the step. It has no control flow, on which a GPU would wait for the host.

    Attributes:
        kind: `cosine` (linear warm-up, then cosine decay), `step` or `constant`.
        peak_rate: The largest learning rate.
        epochs: The length of the phase.
        steps_per_epoch: The length of an epoch.
    """

    kind: str
    peak_rate: float
    epochs: int
    steps_per_epoch: int

    def __call__(self, step: Any) -> tf.Tensor:
        step = tf.cast(step, tf.float32)
        if self.kind == "constant":
            return tf.constant(self.peak_rate, tf.float32)
        if self.kind == "step":
            return self.peak_rate * _STEP_DECAY_FACTOR ** (step // (_STEP_DECAY_EPOCHS * self.steps_per_epoch))
        total_steps = self.epochs * self.steps_per_epoch
        warmup_steps = int(total_steps * _WARMUP_FRACTION)
        warmup = (step + 1) / (warmup_steps + 1)
        progress = tf.minimum((step - warmup_steps) / (total_steps - warmup_steps), 1.0)
        return self.peak_rate * tf.where(step < warmup_steps, warmup, (1 + tf.cos(math.pi * progress)) / 2)


class Muon(keras.optimizers.Muon):
    """Muon (Jordan et al., 2024) for convolution kernels and attention heads; Keras's handles only 2-D weights.

    Depthwise kernels, the pretraining classifiers and all other weights get Adam's update.
    """

    def update_variables(
        self, gradients: Sequence[tf.Tensor], variables: Sequence[keras.Variable], learning_rate: tf.Tensor
    ) -> None:
        """Updates `variables`, given in the order of `build`. Matrices of one shape are orthogonalized together."""
        groups: dict[tuple[int, ...], list[tuple[keras.Variable, tf.Tensor]]] = collections.defaultdict(list)
        for gradient, variable, momentum in zip(gradients, variables, self.momentums, strict=True):
            if self._should_use_adamw(variable):
                self.update_step(gradient, variable, learning_rate)
                continue
            new_momentum = self.momentum * momentum + gradient
            momentum.assign(new_momentum)
            matrices = _reshape_to_matrices(gradient + self.momentum * new_momentum)
            groups[tuple(matrices.shape[1:])].append((variable, matrices))
        for shape, members in groups.items():
            stacked = tf.concat([matrices for _, matrices in members], 0)
            updates = self._orthogonalize(stacked)
            updates *= learning_rate * _UPDATE_RMS * math.sqrt(max(shape))
            counts = [matrices.shape[0] for _, matrices in members]
            for (variable, _), update in zip(members, tf.split(updates, counts)):
                variable.assign_sub(_reshape_from_matrices(update, variable.shape))

    def _orthogonalize(self, matrices: tf.Tensor) -> tf.Tensor:
        """Computes Keras's Newton-Schulz iteration; for tall `matrices`, on their small Gram matrices."""
        _, row_count, column_count = matrices.shape
        # A GPU's TensorFloat-32 products can give a Gram matrix negative eigenvalues, on which the iteration diverges.
        if row_count < 2 * column_count or devices.has_gpu():
            return self.zeropower_via_newtonschulz5(matrices, self.ns_steps)
        matrices /= tf.norm(matrices, axis=[1, 2], keepdims=True) + 1e-7
        gram = tf.matmul(matrices, matrices, transpose_a=True)
        factors: list[tf.Tensor] = []
        for _ in range(self.ns_steps):
            if factors:
                gram = factors[-1] @ gram @ factors[-1]
            factors.append(self.muon_a * tf.eye(column_count) + self.muon_b * gram + self.muon_c * (gram @ gram))
        return matrices @ functools.reduce(tf.matmul, factors)

    def _should_use_adamw(self, variable: keras.Variable) -> bool:
        # Overrides a private Keras method, which `build` calls. The tests of both kinds of update check it.
        return len(variable.shape) < 3 or variable.shape[-1] == 1 or "heads" in variable.path.split("/")


def create_optimizer(name: str, schedule: LearningRateSchedule) -> keras.optimizers.Optimizer:
    """Returns `muon`, `adam` or `sgd` (Nesterov), for use with `update_variables`."""
    # Keras stores a constant rate in a variable, which is part of the checkpoint format, and a function in none.
    learning_rate = schedule.peak_rate if schedule.kind == "constant" else lambda: schedule.peak_rate
    if name == "sgd":
        return keras.optimizers.SGD(learning_rate, _SGD_MOMENTUM, nesterov=True)
    return Muon(learning_rate) if name == "muon" else keras.optimizers.Adam(learning_rate)


def update_variables(
    optimizer: keras.optimizers.Optimizer,
    gradients: Sequence[tf.Tensor],
    variables: Sequence[keras.Variable],
    learning_rate: tf.Tensor,
) -> None:
    """Updates this replica's `variables`. Unlike `optimizer.apply` it has no all-reduce, so XLA compiles it."""
    if isinstance(optimizer, Muon):
        optimizer.update_variables(gradients, variables, learning_rate)
    else:
        for gradient, variable in zip(gradients, variables, strict=True):
            optimizer.update_step(gradient, variable, learning_rate)
    # `assign_add` on this variable would synchronize the replicas. Its handle is that of the local copy.
    iterations = optimizer.iterations.value
    tf.raw_ops.AssignAddVariableOp(resource=iterations.handle, value=tf.ones([], iterations.dtype))


def _reshape_to_matrices(kernel: tf.Tensor) -> tf.Tensor:
    """Returns one matrix for each head of `[inputs, heads, outputs]`, or one for a convolution kernel."""
    if kernel.shape.rank == 3:
        return tf.transpose(kernel, [1, 0, 2])
    return tf.reshape(kernel, [1, -1, kernel.shape[-1]])


def _reshape_from_matrices(matrices: tf.Tensor, shape: Sequence[int]) -> tf.Tensor:
    return tf.transpose(matrices, [1, 0, 2]) if len(shape) == 3 else tf.reshape(matrices, shape)
