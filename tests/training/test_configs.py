"""Every file in configs/, for a few steps of each phase."""

import pytest

from setfeat_tf.artifacts.named_models import load_model
from setfeat_tf.cli.flags import parse_arguments
from setfeat_tf.config.analysis import AblateConfig
from setfeat_tf.config.model_presets import MODEL_PRESETS
from setfeat_tf.config.training import TrainConfig
from setfeat_tf.training.entry_points import run_training
from tests.helpers.fixtures import ROOT
from tests.helpers.runs import read_logged_steps

TINY_SIZES = {
    "image_size": 16,
    "crop_sizes": (),
    "batch_size": 4,
    "steps_per_epoch": 2,
    "train_ways": 2,
    "train_queries": 1,
    "ways": 2,
    "val_episodes": 2,
    "episodes": 2,
    "precision": "float32",
    "mappers": "1-0-0-0",  # Only the first stage and one mapper are built and traced.
}
CONFIG_NAMES = sorted(path.stem for path in ROOT.glob("configs/*.flags"))
# These run the same code as other configs, with different numbers or data.
SLOW_NAMES = {"ablation", "cifar", "cub_paper", "cub_setfeat12", "mini_quick", "short", "tiered"}


def parse_config(name):
    path = ROOT / "configs" / f"{name}.flags"
    if "setfeat_tf.ablate" in path.read_text():
        return parse_arguments(AblateConfig, [f"--flagfile={path}"]).config.training
    return parse_arguments(TrainConfig, [f"--flagfile={path}"]).config


@pytest.mark.parametrize("name", CONFIG_NAMES)
def test_config_states_its_command_and_has_its_own_run_directory(name):
    assert f"--flagfile=configs/{name}.flags" in (ROOT / "configs" / f"{name}.flags").read_text()
    assert str(parse_config(name).to_settings()["run_dir"]) == f"runs/{name}"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] if name in SLOW_NAMES else []) for name in CONFIG_NAMES]
)
def test_config_trains_and_tests(name, tiny_data, tmp_path):
    config = parse_config(name)
    epochs = {key: min(1, config.to_settings()[key]) for key in ("pretrain_epochs", "episodic_epochs")}
    # Models that an earlier config produces are left out.
    paths = {"dataset": "", "data_dir": tiny_data, "run_dir": tmp_path, "init_from": None, "teacher": ()}
    result = run_training(config.replace_settings(**TINY_SIZES, **epochs, **paths), export=False)
    assert result.evaluation.episode_accuracies[1].shape == (2,)
    logged_tags = read_logged_steps(tmp_path).keys()
    for key, epoch_count in epochs.items():
        assert (f"{key.removesuffix('_epochs')}/learning_rate" in logged_tags) == bool(epoch_count)


@pytest.mark.parametrize("name", [name for name, preset in MODEL_PRESETS.items() if preset.model_file])
def test_shipped_model_has_settings_of_its_config(name):
    settings = parse_config(name.removeprefix("setfeat4-")).to_json()
    card = load_model(name).card
    # A card has resolved values for unset settings and checksums for teachers.
    keys = {key for key in card["settings"] if settings[key] is not None} - {"teacher"}
    assert {key: card["settings"][key] for key in keys} == {key: settings[key] for key in keys}
    assert not card["settings"].get("teacher")
    assert card["chosen"]["stage"] == "episodic"
