"""Runs the paper's ablations at one budget, and writes a table and a plot of each. The same command resumes.

python -m setfeat_tf.ablate --flagfile=configs/ablation.flags --studies=metrics
python -m setfeat_tf.ablate --flagfile=configs/cub.flags --run_dir=runs/cub_ablation \\
    --init_from=runs/cub/pretrained.npz --pretrain_epochs=0
"""

from setfeat_tf.cli import runner
from setfeat_tf.config.analysis import AblateConfig
from setfeat_tf.runtime import tensorflow_import


def main(config: AblateConfig) -> int:
    tensorflow_import.import_tensorflow()
    from setfeat_tf.analysis.ablation import run_ablation
    from setfeat_tf.cli.signals import StopOnSignal

    stop_on_signal = StopOnSignal()
    for table in run_ablation(config, callbacks=[stop_on_signal]):
        print(table, flush=True)
    return 128 + stop_on_signal.signal_number if stop_on_signal.signal_number else 0


if __name__ == "__main__":
    runner.run_command(AblateConfig, main, __doc__)
