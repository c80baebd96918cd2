"""Whole runs: their outputs, and resuming them."""

import errno
import json
import os
import shutil

import filelock
import numpy as np
import pytest

import setfeat_tf
from setfeat_tf.errors import UserError
from setfeat_tf.runtime.archive import Archive
from setfeat_tf.serving import saved_model
from setfeat_tf.training.callbacks import Callback
from setfeat_tf.training.inputs import choose_stored_size
from setfeat_tf.training.run_directory import RunDirectory
from tests.helpers.fixtures import create_image, encode_image, run_command, write_file
from tests.helpers.runs import (
    assert_same_outcome,
    read_files,
    read_final_state,
    read_logged_steps,
    read_results,
    train_tiny_run,
)


@pytest.fixture
def moved_run(tiny_run, tmp_path):
    return shutil.copytree(tiny_run[0], tmp_path / "moved")


def test_command_prints_logs_and_exports(tiny_run):
    run_directory, process = tiny_run
    results = read_results(run_directory)["results"]
    assert [(row["ways"], row["shots"], row["metric"]) for row in results] == [(3, 1, "sum_min"), (3, 5, "sum_min")]
    assert results[0]["accuracy"] > 60
    assert f"{results[0]['accuracy']:.2f}" in process.stdout
    assert "Device: CPU" in process.stderr
    assert "Best model: " in process.stderr
    assert "tensorflow" not in process.stderr.lower()
    assert "WARNING" not in process.stderr
    assert (run_directory / "export" / "1" / "saved_model.pb").exists()


def test_tensorboard_has_training_and_validation_scalars(tiny_run):
    steps = read_logged_steps(tiny_run[0])
    for tag in ("validation/accuracy", "validation_by_mapper/2a", "mappers/off_diagonal_matches"):
        assert steps[tag] == [3, 6, 9]
    for name in ("loss", "accuracy", "learning_rate", "images_per_second"):
        assert steps[f"pretrain/{name}"] == [3, 6]
        assert steps[f"episodic/{name}"] == [9]
    assert {"validation/sample_episode", "_hparams_/session_start_info"} <= steps.keys()


def test_results_and_export_use_the_best_model(tiny_run):
    run_directory = tiny_run[0]
    best_model = setfeat_tf.load(run_directory)
    reported = read_results(run_directory)["model"]
    assert reported["fingerprint"] == best_model.stored.fingerprint
    assert reported["fingerprint"] == saved_model.get_latest_fingerprint(run_directory / "export")
    assert reported["stage"] == "pretrain"  # This run's later validations are no better.
    assert (best_model.encoder.get_weights()[0] != read_final_state(run_directory)["0000_kernel"]).any()


def test_evaluate_reproduces_the_results_from_the_test_split_alone(tiny_run, tiny_data, tmp_path):
    shutil.copytree(tiny_data / "test", tmp_path / "test")
    flags = ("--episodes=20", "--precision=float32", "--replicas=2", "--json")
    process = run_command("evaluate", f"--model={tiny_run[0]}", f"--data_dir={tmp_path}", *flags)
    assert json.loads(process.stdout)["results"] == read_results(tiny_run[0])["results"]


def test_finished_run_is_not_modified(moved_run, tiny_data):
    shutil.rmtree(moved_run / "checkpoints")
    original_files = read_files(moved_run)
    with pytest.raises(UserError, match="no checkpoints to extend"):
        train_tiny_run(tiny_data, moved_run, "--episodic_epochs=2")
    result = train_tiny_run(tiny_data, moved_run, export=True)
    assert result.evaluation.to_json()["results"] == read_results(moved_run)["results"]
    assert read_files(moved_run) == original_files


def test_run_recovers_from_a_full_disk_and_a_corrupt_checkpoint(tiny_run, tiny_data, tmp_path, monkeypatch, caplog):
    original_fsync = os.fsync

    def fail_on_episodic_checkpoint(descriptor):
        if list(tmp_path.glob("checkpoints/.episodic*")):
            raise OSError(errno.ENOSPC, "No space left on device")
        original_fsync(descriptor)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left on device.*intact"):
        patch.setattr(os, "fsync", fail_on_episodic_checkpoint)
        train_tiny_run(tiny_data, tmp_path)
    os.truncate(max(tmp_path.glob("checkpoints/pretrain-*")), 5000)
    train_tiny_run(tiny_data, tmp_path)
    assert "resuming from pretrain-000000003.npz" in caplog.text
    assert_same_outcome(tmp_path, tiny_run[0])


def test_run_is_extended_and_keeps_foreign_files(moved_run, tiny_data):
    foreign_paths = [moved_run / "events" / "events.out.tfevents.1.mine", moved_run / ".notes.partial"]
    for path in foreign_paths:
        path.touch()
    best_accuracy = Archive.load(moved_run / "model.npz", "model").header["card"]["chosen"]["validation_accuracy"]
    os.truncate(max(moved_run.glob("checkpoints/pretrain-*")), 10)  # The episodic phase does not need it.
    train_tiny_run(tiny_data, moved_run, "--episodic_epochs=2")
    results = read_results(moved_run)
    assert results["steps"] == {"pretrain": 6, "episodic": 6}
    assert results["model"]["validation_accuracy"] >= best_accuracy
    assert read_logged_steps(moved_run)["validation/accuracy"] == [3, 6, 9, 12]
    assert all(path.exists() for path in foreign_paths)
    record = (moved_run / "run.json").read_text()
    with pytest.raises(UserError, match="`episodic_epochs` is fewer"):
        train_tiny_run(tiny_data, moved_run)
    assert (moved_run / "run.json").read_text() == record


class StopAtStep(Callback):
    def __init__(self, step):
        self.step = step

    def on_log(self, state, logs):
        state.stop_requested = state.global_step == self.step


def test_resume_keeps_episodes_per_step_when_replica_count_changes(moved_run, tiny_data, tmp_path):
    flags = ("--pretrain_epochs=0", "--episodic_epochs=2", "--mappers=1-0-0-0")
    train_tiny_run(tiny_data, tmp_path / "run", *flags, "--replicas=2", callbacks=[StopAtStep(3)])
    assert train_tiny_run(tiny_data, tmp_path / "run", *flags).settings["episodes_per_step"] == 2
    with pytest.raises(UserError, match="`episodes_per_step` must be a multiple of the replica count"):
        train_tiny_run(tiny_data, moved_run, "--episodic_epochs=2", "--replicas=2")


@pytest.mark.gpu
def test_compiled_run_resumes(tiny_data, tmp_path, gpu_code_path):
    flags = ("--pretrain_epochs=0", "--episodic_epochs=2", "--episodic_optimizer=sgd", "--mappers=2-0-0-0")
    train_tiny_run(tiny_data, tmp_path / "expected", *flags)
    assert train_tiny_run(tiny_data, tmp_path / "actual", *flags, callbacks=[StopAtStep(3)]).evaluation is None
    train_tiny_run(tiny_data, tmp_path / "actual", *flags)
    actual_state = read_final_state(tmp_path / "actual")
    for name, expected in read_final_state(tmp_path / "expected").items():
        # A GPU's reductions are not ordered, so its results vary by rounding.
        np.testing.assert_allclose(actual_state[name], expected, atol=1e-5, err_msg=name)


@pytest.mark.slow
def test_more_pretraining_restarts_the_episodic_phase(moved_run, tiny_data):
    train_tiny_run(tiny_data, moved_run, "--pretrain_epochs=3")
    assert read_results(moved_run)["steps"] == {"pretrain": 9, "episodic": 3}
    assert read_logged_steps(moved_run)["episodic/loss"] == [12]
    assert read_logged_steps(moved_run)["pretrain/loss"] == [3, 6, 9]


def test_divergence_does_not_replace_the_best_model(tiny_data, tmp_path):
    with pytest.raises(UserError, match="non-finite .* at episodic step"):
        train_tiny_run(tiny_data, tmp_path, "--pretrain_epochs=1", "--episodic_rate=1e30")
    assert setfeat_tf.load(tmp_path).card["chosen"]["stage"] == "pretrain"
    assert not list(tmp_path.glob("checkpoints/episodic*"))


def test_incompatible_resume_is_rejected(moved_run, tiny_data, tmp_path):
    original_files = read_files(moved_run)
    with pytest.raises(UserError, match="`seed` was 0, now 1"):
        train_tiny_run(tiny_data, moved_run, "--seed=1")
    with pytest.raises(UserError, match="backbone changed"):
        train_tiny_run(tiny_data, moved_run, "--backbone=setfeat4_512")
    other_data = shutil.copytree(tiny_data, tmp_path / "other")
    write_file(other_data / "val" / "class003" / "0.png", encode_image(create_image(99, 0)))
    with pytest.raises(UserError, match="other data .*val images"):
        train_tiny_run(other_data, moved_run)
    with filelock.FileLock(moved_run / ".lock"), pytest.raises(UserError, match="Another trainer"):
        train_tiny_run(tiny_data, moved_run)
    with pytest.raises(UserError, match="has other files"):
        train_tiny_run(tiny_data, other_data)
    assert read_files(moved_run) == original_files


def test_corrupt_only_checkpoint_is_rejected(tmp_path):
    write_file(tmp_path / "checkpoints" / "pretrain-000000003.npz", b"PK")
    with pytest.raises(UserError, match="no valid earlier one"):
        RunDirectory(tmp_path).load_latest_checkpoint("pretrain")


@pytest.mark.parametrize(
    ("source_size", "image_count", "expected_size"),
    [(375, 1000, 168), (100, 1000, 100), (32, 1000, 84), (375, 10_000, 129), (375, 1_000_000, 84)],
)
def test_stored_size_follows_the_source_within_the_budget(source_size, image_count, expected_size, monkeypatch):
    monkeypatch.setenv("SETFEAT_CACHE_GB", "1")
    assert choose_stored_size(source_size, 84, 0.25, image_count) == expected_size
