"""Trains the variants of the ablation studies. Each is an ordinary run, tested on the same episodes."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from setfeat_tf.analysis.ablation_report import write_study_report
from setfeat_tf.analysis.studies import REFERENCE_VARIANT, STUDIES, Study, Variant
from setfeat_tf.config.analysis import AblateConfig
from setfeat_tf.config.training import TrainConfig
from setfeat_tf.errors import UserError
from setfeat_tf.evaluation.results import EvaluationResult
from setfeat_tf.training.callbacks import Callback
from setfeat_tf.training.entry_points import run_training

logger = logging.getLogger(__name__)


def run_ablation(config: AblateConfig, callbacks: Sequence[Callback] = ()) -> Iterator[str]:
    """Runs or resumes each study, and writes its report in `run_dir`.

    The runs are in the `runs` subdirectory. Variants of one layout share their pretraining. With `init_from`, all
    variants start from that model, and those of another layout are omitted.

    Args:
        config: The studies and their training settings.
        callbacks: Passed to every run. If one of them stops a run, the iteration ends.

    Yields:
        Each study's table, as Markdown.

    Raises:
        UserError: If a run cannot be trained, or TF_CONFIG is set.
    """
    if os.environ.get("TF_CONFIG"):
        raise UserError("The ablation studies run on one worker, so TF_CONFIG must not be set.")
    trainer = _VariantTrainer(config.training, callbacks)
    with contextlib.suppress(_RunStoppedError):
        for study_name in dict.fromkeys(config.studies):
            results = trainer.train_study(STUDIES[study_name])
            yield write_study_report(config.training.run_directory, study_name, results)


class _RunStoppedError(Exception):
    """A callback stopped a run before its test."""


class _VariantTrainer:
    """Trains each run once, however many variants and studies use it."""

    def __init__(self, config: TrainConfig, callbacks: Sequence[Callback]) -> None:
        self._config = config
        self._callbacks = callbacks
        self._results: dict[Path, EvaluationResult] = {}

    def train_study(self, study: Study) -> dict[str, EvaluationResult]:
        """Returns the test result of each variant, by row name."""
        results = {}
        for row_name, variant in study.variants.items():
            if self._config.model.init_from and variant.mappers != REFERENCE_VARIANT.mappers:
                logger.info("Omitting %s, whose layout differs from that of `init_from`.", row_name)
            else:
                results[row_name] = self._train_variant(variant)
        return results

    def _train_variant(self, variant: Variant) -> EvaluationResult:
        init_from = self._config.model.init_from
        if not init_from:
            init_from = self._train_run(f"{variant.mappers}_pretrain", mappers=variant.mappers, episodic_epochs=0)
        run_name = f"{variant.mappers}_{variant.metric}{variant.top_m or ''}"
        return self._results[self._train_run(run_name, **variant._asdict(), pretrain_epochs=0, init_from=init_from)]

    def _train_run(self, run_name: str, **changes: Any) -> Path:
        """Trains with `changes` to the shared settings, and returns the run directory."""
        run_directory = self._config.run_directory / "runs" / run_name
        if run_directory not in self._results:
            logger.info("== %s", run_name)
            config = self._config.replace_settings(run_dir=run_directory, **changes)
            result = run_training(config, export=False, callbacks=self._callbacks).evaluation
            if result is None:
                raise _RunStoppedError
            self._results[run_directory] = result
        return run_directory
