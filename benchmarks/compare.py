"""Times the product and the PyTorch baselines in alternation, on the GPU if there is one, and prints the medians.

    python -m venv .venv-torch && .venv-torch/bin/pip install torch
    python -m benchmarks.compare --torch_python=.venv-torch/bin/python

Other flags, such as --precision=float32, go to the product. Run nothing else meanwhile.
"""

import argparse
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from setfeat_tf.runtime.text import format_markdown_table

STYLES = ("plain", "tuned", "compiled")
_BASELINE_SCRIPT = str(Path(__file__).with_name("torch_peer.py"))


def start_workers(
    backbone: str, task: str, batch_size: int, torch_python: str, styles: Sequence[str], flags: Sequence[str]
) -> list[subprocess.Popen]:
    """Starts the product's process and one for each PyTorch style. All use Adam."""
    shared = [task, f"--backbone={backbone}", f"--batch_size={batch_size}"]
    commands = [[sys.executable, "-m", "benchmarks.throughput", *shared, "--pretrain_optimizer=adam", *flags]]
    commands += [[torch_python, _BASELINE_SCRIPT, *shared, f"--style={style}"] for style in styles]
    return [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for command in commands]


def wait_for_warmup(workers: Sequence[subprocess.Popen]) -> None:
    for worker in workers:
        if not worker.stdout.readline():
            raise RuntimeError(f"The worker exited during its warm-up: {' '.join(worker.args)}")


def measure_speeds(workers: Sequence[subprocess.Popen], round_count: int) -> list[list[float]]:
    """Returns each worker's images per second in each round. One runs at a time."""
    samples: list[list[float]] = [[] for _ in workers]
    for _ in range(round_count):
        for worker, worker_samples in zip(workers, samples):
            print(file=worker.stdin, flush=True)
            worker_samples.append(float(worker.stdout.readline()))
    return samples


def format_baseline(speeds: Sequence[float], baseline_speeds: Sequence[float]) -> str:
    """Returns the baseline's median speed, the ratio of the medians, and the lowest ratio in any round."""
    median = statistics.median(baseline_speeds)
    lowest_ratio = min(speed / baseline_speed for speed, baseline_speed in zip(speeds, baseline_speeds))
    return f"{median:.1f} ({statistics.median(speeds) / median:.2f}x; lowest {lowest_ratio:.2f}x)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--torch_python", required=True)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch_size", type=int, default=64)
    parser.add_argument("--backbones", nargs="+", default=["setfeat4", "setfeat12"])
    parser.add_argument("--tasks", nargs="+", choices=("pretrain", "embed"), default=["pretrain", "embed"])
    parser.add_argument("--styles", nargs="+", choices=STYLES, default=STYLES)
    arguments, flags = parser.parse_known_args()
    rows = []
    for backbone in arguments.backbones:
        for task in arguments.tasks:
            workers = start_workers(
                backbone, task, arguments.batch_size, arguments.torch_python, arguments.styles, flags
            )
            wait_for_warmup(workers)
            speeds, *baselines = measure_speeds(workers, arguments.rounds)
            for worker in workers:
                worker.communicate()
            cells = [format_baseline(speeds, baseline_speeds) for baseline_speeds in baselines]
            rows.append([f"{backbone} {task}", f"{statistics.median(speeds):.1f}", *cells])
    print(format_markdown_table(("Images per second", "setfeat-tf", *arguments.styles), rows))


if __name__ == "__main__":
    main()
