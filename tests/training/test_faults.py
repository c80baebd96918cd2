"""Training processes that are killed or signaled, and two workers on loopback."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from tests.helpers import fixtures
from tests.helpers.runs import assert_same_outcome, read_final_state, train_tiny_run
from tests.helpers.steps import assert_relative_error_below

LONGER_RUN = ["--steps_per_epoch=25", "--average_decay=0.9", "--crop_sizes=16,24", "--image_size=24"]
# A low SGD rate keeps rounding differences between the two strategies small.
CLUSTER_RUN = ["--pretrain_optimizer=sgd", "--episodic_optimizer=sgd", "--pretrain_rate=1e-4", "--episodic_rate=1e-5"]
CLUSTER_RUN += ["--mappers=2-0-0-0"]  # Each worker traces its own steps, so only one stage is built.


def start_training(data_directory, run_directory, *flags, **options):
    paths = (f"--data_dir={data_directory}", f"--run_dir={run_directory}")
    return fixtures.start_command("train", *fixtures.TINY_RUN, *paths, *flags, **options)


def wait_for_file(directory, pattern, process):
    while not any(directory.glob(pattern)):
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.001)


def find_free_addresses():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in (first, second)]


def assert_similar_state(actual_directory, expected_directory):
    expected_state = read_final_state(expected_directory)
    for name, actual in read_final_state(actual_directory).items():
        np.testing.assert_allclose(actual, expected_state[name], atol=1e-4, err_msg=name)
    # SGD's momentum is linear in the gradients, so unlike the weights it shows an error in their scale.
    states = (read_final_state(actual_directory), expected_state)
    momenta = [np.concatenate([v.ravel() for k, v in state.items() if k.endswith("momentum")]) for state in states]
    assert_relative_error_below(*momenta, 0.05)


@pytest.fixture(scope="module")
def uninterrupted_run(tiny_data, tmp_path_factory):
    return train_tiny_run(tiny_data, tmp_path_factory.mktemp("uninterrupted"), *LONGER_RUN).run_dir


@pytest.mark.slow
def test_run_killed_at_every_write_resumes_exactly(tiny_data, uninterrupted_run, tmp_path):
    patterns = [
        *("run.json", "checkpoints/.pretrain*", ".pretrained.npz*", ".model.npz*"),
        *("checkpoints/pretrain-*50.npz", "checkpoints/.episodic*", "checkpoints/episodic-*"),
        *("results.json", "export/.*.partial/variables"),
    ]
    rng = random.Random(0)
    for pattern in patterns:
        process = start_training(tiny_data, tmp_path, *LONGER_RUN)
        wait_for_file(tmp_path, pattern, process)
        time.sleep(rng.uniform(0, 0.002))
        process.kill()
        process.communicate()
    train_tiny_run(tiny_data, tmp_path, *LONGER_RUN)
    assert_same_outcome(tmp_path, uninterrupted_run)
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_run_resumes_exactly_after_a_signal_and_a_kill(signal_number, tiny_data, uninterrupted_run, tmp_path):
    process = start_training(tiny_data, tmp_path, *LONGER_RUN)
    wait_for_file(tmp_path, "model.npz", process)
    time.sleep(0.3)
    process.send_signal(signal_number)
    completed = fixtures.wait_for_exit(process, timeout=120)
    assert completed.returncode == 128 + signal_number
    step = int(completed.stderr.split("Stopped and saved at pretrain step ")[1].split(";")[0])
    assert (tmp_path / "checkpoints" / f"pretrain-{step:09d}.npz").exists()
    process = start_training(tiny_data, tmp_path, *LONGER_RUN)
    wait_for_file(tmp_path, "pretrained.npz", process)
    process.kill()
    process.communicate()
    train_tiny_run(tiny_data, tmp_path, *LONGER_RUN)
    assert_same_outcome(tmp_path, uninterrupted_run)


def test_launcher_with_two_workers_matches_two_replicas(tiny_data, tmp_path):
    flags = [*fixtures.TINY_RUN, *CLUSTER_RUN, f"--data_dir={tiny_data}", f"--run_dir={tmp_path / 'cluster'}"]
    environment = {"PYTHON": sys.executable, "no_proxy": "127.0.0.1", "CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run(
        [fixtures.ROOT / "launch" / "multi_worker.sh", ",".join(find_free_addresses()), "all", *flags],
        env=os.environ | environment,
        cwd=fixtures.ROOT,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("Accuracy") == 1
    train_tiny_run(tiny_data, tmp_path / "local", *CLUSTER_RUN, "--replicas=2")
    assert_similar_state(tmp_path / "cluster", tmp_path / "local")


def start_workers(data_directory, directory, *flags):
    """The second worker gets a separate run directory, which it must not create."""
    cluster = {"worker": find_free_addresses()}
    workers = []
    for index, name in enumerate(("chief", "other")):
        tf_config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        environment = {"TF_CONFIG": tf_config, "no_proxy": "127.0.0.1"}
        workers.append(start_training(data_directory, directory / name, *flags, env=environment))
    return workers


@pytest.mark.slow
def test_two_workers_resume_after_either_is_killed(tiny_data, tmp_path):
    flags = [*LONGER_RUN, *CLUSTER_RUN]
    train_tiny_run(tiny_data, tmp_path / "local", *flags, "--replicas=2")
    for killed_index, pattern in ((1, "pretrain-*25.npz"), (0, "pretrain-*50.npz")):
        workers = start_workers(tiny_data, tmp_path, *flags)
        wait_for_file(tmp_path / "chief" / "checkpoints", pattern, workers[0])
        workers[killed_index].kill()
        survivor = fixtures.wait_for_exit(workers[1 - killed_index], timeout=150)
        workers[killed_index].communicate()
        assert survivor.returncode != 0
        assert "Traceback" not in survivor.stderr, survivor.stderr
    chief, other = map(fixtures.wait_for_exit, start_workers(tiny_data, tmp_path, *flags))
    assert (chief.returncode, other.returncode) == (0, 0), chief.stderr + other.stderr
    assert "pretrain epoch 1/2" not in chief.stderr
    assert "Accuracy" in chief.stdout
    assert not other.stdout
    assert not (tmp_path / "other").exists()
    assert_similar_state(tmp_path / "chief", tmp_path / "local")


@pytest.mark.slow
def test_memory_does_not_grow(tiny_data, tmp_path):
    process = start_training(tiny_data, tmp_path, "--pretrain_epochs=400", "--steps_per_epoch=20")
    private_megabytes = []
    try:
        for step in (1000, 5000):
            wait_for_file(tmp_path, f"checkpoints/pretrain-{step:09d}.npz", process)
            memory = psutil.Process(process.pid).memory_info()
            private_megabytes.append((memory.rss - memory.shared) / 1e6)
    finally:
        process.kill()
    assert private_megabytes[1] < private_megabytes[0] + 25


def test_launcher_gives_each_local_worker_its_own_gpus(tmp_path):
    fake_python = fixtures.write_file(tmp_path / "python", '#!/bin/sh\necho "$CUDA_VISIBLE_DEVICES"\n')
    fake_python.chmod(0o755)
    command = [fixtures.ROOT / "launch" / "multi_worker.sh", "127.0.0.1:1,127.0.0.1:2", "all"]
    environment = os.environ | {"PYTHON": str(fake_python), "CUDA_VISIBLE_DEVICES": "0,1,4,5"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert sorted(process.stdout.split()) == ["0,1", "4,5"]
