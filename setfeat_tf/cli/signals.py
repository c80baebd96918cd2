"""Stops a training run cleanly on SIGINT and SIGTERM."""

import signal
from typing import Any

from setfeat_tf.training.callbacks import Callback, TrainingState


class StopOnSignal(Callback):
    """Defers a signal during a phase, so that the run saves a checkpoint first. A second Ctrl-C acts at once.

    Attributes:
        signal_number: The signal that was received, if any.
    """

    def __init__(self) -> None:
        self.signal_number: int | None = None
        self._previous_handlers: dict[int, Any] = {}
        self._state: TrainingState | None = None

    @property
    def is_stopped(self) -> bool:
        """Whether the last phase ended early, on a signal to this worker or to another."""
        return self._state is not None and (self._state.stop_requested or self._state.step < self._state.phase.steps)

    def on_phase_begin(self, state: TrainingState) -> None:
        self._state = state
        state.stop_requested = self.signal_number is not None
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            self._previous_handlers[signal_number] = signal.signal(signal_number, self._request_stop)

    def on_phase_end(self, state: TrainingState) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)

    def _request_stop(self, signal_number: int, _frame: object) -> None:
        assert self._state is not None
        self.signal_number = self.signal_number or signal_number
        self._state.stop_requested = True
        # SIGTERM stays deferred, because a launcher forwards it to workers that the terminal has signaled already.
        signal.signal(signal.SIGINT, self._previous_handlers[signal.SIGINT])
