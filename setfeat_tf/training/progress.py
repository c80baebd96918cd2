"""Reports a run's progress on standard error."""

import logging
import math
import time
from collections.abc import Mapping

import tqdm

from setfeat_tf.runtime import devices
from setfeat_tf.training.callbacks import Callback, TrainingState
from setfeat_tf.training.validation import ValidationScore

_BAR_FORMAT = "{l_bar}{bar}| {n_fmt}/{total_fmt} steps{postfix}"
_GPU_SECONDS_PER_LINE = 10  # An epoch on a GPU can take a fraction of a second.

logger = logging.getLogger(__name__)


class ProgressReporter(Callback):
    """Shows a progress bar on a terminal, and otherwise logs a line at the end of an epoch."""

    def on_phase_begin(self, state: TrainingState) -> None:
        phase = state.phase
        self._bar = tqdm.tqdm(
            desc=phase.name, total=phase.steps, initial=state.step, bar_format=_BAR_FORMAT, disable=None
        )
        self._next_line_time = -math.inf

    def on_log(self, state: TrainingState, logs: Mapping[str, float]) -> None:
        speed = logs["images_per_second"]
        remaining_seconds = state.phase.images_per_step / speed * state.phase.estimate_remaining_work(state.step)
        status = (
            f"loss {logs['loss']:.3f}, accuracy {logs['accuracy']:.1f}, {speed:.0f} images/s, "
            f"{tqdm.tqdm.format_interval(remaining_seconds)} left"
        )
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update(state.step - self._bar.n)
        if self._bar.disable and state.is_epoch_end and time.monotonic() >= self._next_line_time:
            logger.info("%s: %s", _describe_epoch(state), status)
            self._next_line_time = time.monotonic() + (_GPU_SECONDS_PER_LINE if devices.has_gpu() else 0)

    def on_validation(self, state: TrainingState, score: ValidationScore) -> None:
        with tqdm.tqdm.external_write_mode():
            logger.info("%s: validation %.2f +- %.2f", _describe_epoch(state), score.accuracy, score.ci95)

    def on_phase_end(self, state: TrainingState) -> None:
        self._bar.close()


def _describe_epoch(state: TrainingState) -> str:
    return f"{state.phase.name} epoch {state.epoch}/{state.phase.epochs}"
