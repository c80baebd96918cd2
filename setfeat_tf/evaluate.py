"""Tests a model on few-shot episodes, or compares several on the same episodes. The defaults are the paper's protocol.

python -m setfeat_tf.evaluate --model=runs/mini --data_dir=data/mini_imagenet
python -m setfeat_tf.evaluate --model=runs/mini --model=setfeat4-mini --data_dir=data/mini_imagenet
"""

import json

from setfeat_tf.cli import runner, tables
from setfeat_tf.config.evaluation import EvaluateCommandConfig
from setfeat_tf.runtime import tensorflow_import


def main(config: EvaluateCommandConfig) -> None:
    tensorflow_import.import_tensorflow()
    from setfeat_tf.evaluation.evaluator import run_evaluation

    comparison = run_evaluation(config.evaluation)
    if len(comparison.results) == 1:
        (result,) = comparison.results.values()
        report = result.to_json()
        table = tables.format_results_table(report)
    else:
        report = comparison.to_json()
        table = tables.format_comparison_tables(report)
    print(json.dumps(report, indent=2) if config.json else table)


if __name__ == "__main__":
    runner.run_command(EvaluateCommandConfig, main, __doc__)
