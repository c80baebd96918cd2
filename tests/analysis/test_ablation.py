import csv
import json
import signal

import pytest

from setfeat_tf import ablate
from setfeat_tf.artifacts.named_models import load_model
from setfeat_tf.config.analysis import AblateConfig
from setfeat_tf.errors import UserError
from setfeat_tf.training.progress import ProgressReporter
from tests.helpers.untrained_models import run_main, write_model

TRAINING_FLAGS = [
    "--image_size=16",
    "--steps_per_epoch=1",
    "--episodic_epochs=1",
    "--val_episodes=4",
    "--episodes=4",
    "--precision=float32",
]


def read_run_settings(directory):
    return {path.parent.name: json.loads(path.read_text())["config"] for path in directory.glob("runs/*/run.json")}


def read_checkpoint_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.glob("runs/*/checkpoints/*")}


def test_init_from_replaces_pretraining_and_omits_other_layouts(tiny_data, tmp_path):
    model_path = write_model(tmp_path / "pretrained.npz", layout=(1, 2, 3, 4))
    directory = tmp_path / "ablation"
    flags = [f"--data_dir={tiny_data}", f"--run_dir={directory}", f"--init_from={model_path}", "--pretrain_epochs=0"]
    run_main(ablate, *TRAINING_FLAGS, *flags, "--studies=metrics")
    rows = list(csv.DictReader((directory / "metrics.csv").read_text().splitlines()))
    assert [row["variant"] for row in rows if row["shots"] == "1"] == ["match-sum", "min-min", "sum-min"]
    assert read_run_settings(directory).keys() == {"1-2-3-4_match_sum", "1-2-3-4_min_min", "1-2-3-4_sum_min"}
    model = load_model(directory / "runs" / "1-2-3-4_min_min")
    assert model.metric.name == "min_min"
    assert model.card["settings"]["init_from"] == load_model(model_path).fingerprint


def test_signal_stops_study_before_next_variant(tiny_data, tmp_path, monkeypatch):
    monkeypatch.setattr(ProgressReporter, "on_validation", lambda *_: signal.raise_signal(signal.SIGINT))
    model_path = write_model(tmp_path / "pretrained.npz", layout=(1, 2, 3, 4))
    directory = tmp_path / "ablation"
    flags = [f"--data_dir={tiny_data}", f"--run_dir={directory}", f"--init_from={model_path}"]
    assert run_main(ablate, *TRAINING_FLAGS, *flags) == 128 + signal.SIGINT
    assert list(read_run_settings(directory)) == ["1-2-3-4_match_sum"]
    assert len(read_checkpoint_times(directory)) == 1
    assert not (directory / "metrics.md").exists()


@pytest.mark.slow
def test_study_shares_pretraining_and_resumes(tiny_data, tmp_path, capsys):
    flags = [f"--data_dir={tiny_data}", f"--run_dir={tmp_path}", "--pretrain_epochs=1", "--batch_size=8"]
    run_main(ablate, *TRAINING_FLAGS, *flags, "--studies=metrics")
    expected_output = capsys.readouterr().out
    expected_times = read_checkpoint_times(tmp_path)
    run_settings = read_run_settings(tmp_path)
    pretrained_names = [name for name, settings in run_settings.items() if settings["pretrain_epochs"]]
    assert len(run_settings) == 6
    assert sorted(pretrained_names) == ["0-0-0-0_pretrain", "1-2-3-4_pretrain"]
    assert "ProtoNet" in expected_output
    run_main(ablate, *TRAINING_FLAGS, *flags, "--studies=metrics")
    assert capsys.readouterr().out == expected_output
    assert read_checkpoint_times(tmp_path) == expected_times


def test_init_from_changes_defaults():
    config = AblateConfig.from_settings({"run_dir": "unused", "init_from": "model.npz"})
    assert config.studies == ("metrics", "top_m")
    assert config.training.pretrain.pretrain_epochs == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mappers": "1-1-1-1"}, "The studies set `mappers` and `metric`"),
        ({"metric": "min_min"}, "The studies set `mappers` and `metric`"),
        ({"episodic_epochs": 0}, "`episodic_epochs` must be at least 1"),
        ({"pretrain_epochs": 0}, "requires `init_from`"),
        ({"init_from": "model.npz", "pretrain_epochs": 1}, "requires `pretrain_epochs=0`"),
        ({"init_from": "model.npz", "studies": "layouts"}, "cannot start from `init_from`"),
        ({"init_from": "model.npz", "batch_size": 8}, "`batch_size` has no effect"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(UserError, match=message):
        AblateConfig.from_settings({"run_dir": "unused", **settings})
