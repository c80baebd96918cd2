"""The loop of both phases. It runs steps and validations, and notifies callbacks."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from setfeat_tf.errors import UserError
from setfeat_tf.runtime import devices
from setfeat_tf.training.callbacks import Callback, TrainingState
from setfeat_tf.training.cluster import Cluster
from setfeat_tf.training.train_step import TrainStep
from setfeat_tf.training.validation import ValidationScore

_CPU_STEPS_PER_LOG = 10
_GPU_STEPS_PER_LOG = 200


class TrainingLoop:
    """Runs one phase from `state.step` to its end.

    Args:
        state: The progress, which the loop updates.
        train_step: Runs the steps.
        validate: Scores the encoder.
        callbacks: Notified in order.
        cluster: The workers, which agree on stopping at log steps.
    """

    def __init__(
        self,
        state: TrainingState,
        train_step: TrainStep,
        validate: Callable[[], ValidationScore],
        callbacks: Sequence[Callback],
        cluster: Cluster,
    ) -> None:
        self._state = state
        self._train_step = train_step
        self._validate = validate
        self._callbacks = callbacks
        self._cluster = cluster

    def run(self, batches: Iterator[Any], validate_first: bool) -> bool:
        """Trains on `batches`, which start at `state.step`, and returns false if a callback stopped the run.

        Raises:
            UserError: If the loss is not finite.
        """
        state = self._state
        for callback in self._callbacks:
            callback.on_phase_begin(state)
        if validate_first:
            self._run_validation()
        while not (is_stopped := self._cluster.reduce_any(state.stop_requested)) and state.step < state.phase.steps:
            self._train_until_log(batches)
            if state.phase.is_validation_step(state.step):
                self._run_validation()
        for callback in self._callbacks:
            callback.on_phase_end(state)
        return not is_stopped

    def _train_until_log(self, batches: Iterator[Any]) -> None:
        state = self._state
        phase = state.phase
        steps_per_log = _GPU_STEPS_PER_LOG if devices.has_gpu() else _CPU_STEPS_PER_LOG
        start_step = state.step
        log_step = min(start_step - start_step % period + period for period in (steps_per_log, phase.steps_per_epoch))
        start_time = time.perf_counter()
        totals = []
        while state.step < log_step:
            # A CPU step can take seconds, so a single worker checks for a stop request after each one.
            end_step = min(log_step, phase.get_crop_size_end(state.step)) if devices.has_gpu() else state.step + 1
            totals.append(self._train_step.run_steps(batches, end_step - state.step, phase.get_crop_size(state.step)))
            state.step = end_step
            if state.stop_requested and self._cluster.is_single_worker:
                break
        step_count = state.step - start_step
        logs = self._train_step.name_scalars(sum(totals[1:], totals[0]) / step_count)
        check_finite([logs["loss"]], "loss", state)
        logs["images_per_second"] = phase.images_per_step * step_count / (time.perf_counter() - start_time)
        logs["learning_rate"] = self._train_step.get_learning_rate()
        for callback in self._callbacks:
            callback.on_log(state, logs)

    def _run_validation(self) -> None:
        score = self._validate()
        check_finite([score.sets], "features", self._state)
        for callback in self._callbacks:
            callback.on_validation(self._state, score)


def check_finite(values: Sequence[Any], subject: str, state: TrainingState) -> None:
    """Raises `UserError` if any of `values`, which `subject` names, has a NaN or an infinity."""
    if not all(np.isfinite(value).all() for value in values):
        name = state.phase.name
        raise UserError(
            f"Training diverged: non-finite {subject} at {name} step {state.step}. The best model is intact. "
            f"Try a lower `{name}_rate` in a new `run_dir`."
        )
