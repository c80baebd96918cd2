"""Training from Python, with custom metrics, backbones, tasks and teachers."""

import concurrent.futures
import logging
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf

import setfeat_tf
from setfeat_tf.errors import UserError
from setfeat_tf.training.run_directory import RunDirectory
from setfeat_tf.training.run_record import RunRecord
from tests.helpers.fixtures import create_image, encode_image, parse_train_config, write_file
from tests.helpers.networks import create_two_stage_network
from tests.helpers.runs import read_final_state, read_logged_steps, train_tiny_run
from tests.helpers.untrained_models import write_model

TINY_SETTINGS = {"image_size": 16, "steps_per_epoch": 2, "episodic_epochs": 1, "val_episodes": 10, "episodes": 10}
IMAGES = np.stack([create_image(class_index, index) for class_index in range(8) for index in range(4)])
LABELS = np.arange(8).repeat(4)


class ScaledDotProduct(setfeat_tf.SetMetric):
    def __init__(self, scale):
        self.scale = scale

    def compute_similarity(self, queries, prototypes):
        return self.scale * tf.einsum("...qmd,...nmd->...qn", queries, prototypes)


class OffsetTask(setfeat_tf.Task):
    def __init__(self):
        super().__init__()
        self.offset = self.add_weight((), "ones", name="offset")

    def compute_losses(self, batch, sets):
        return {"offset": tf.square(self.offset)}


def test_train_model_in_a_thread_with_a_custom_metric_and_task(tmp_path):
    handler = signal.getsignal(signal.SIGINT)
    settings = TINY_SETTINGS | {"mappers": "0-2-0-0", "pretrain_epochs": 0, "metric": ScaledDotProduct(0.5), "seed": 3}
    with concurrent.futures.ThreadPoolExecutor() as executor:
        future = executor.submit(setfeat_tf.train_model, (IMAGES, LABELS), tmp_path, tasks=[OffsetTask], **settings)
        result = future.result()
    assert signal.getsignal(signal.SIGINT) is handler
    assert result.model.stored.metric == ScaledDotProduct(0.5)
    assert result.evaluation.seed == 0
    evaluation = setfeat_tf.evaluate_model(
        tmp_path, (IMAGES, LABELS), episodes=10, precision=result.evaluation.precision
    )
    np.testing.assert_array_equal(evaluation.episode_accuracies[1], result.evaluation.episode_accuracies[1])
    assert (tmp_path / "export" / "1" / "saved_model.pb").exists()
    assert read_logged_steps(tmp_path)["episodic/loss_offset"] == [2]
    assert [value < 1 for name, value in read_final_state(tmp_path).items() if name.endswith("_offset")] == [True]


def test_frozen_backbone_processes_each_image_once_and_is_stored_in_the_model(tiny_data, tmp_path, monkeypatch):
    network = create_two_stage_network()
    network.save(tmp_path / "network.keras")
    image_counts = []
    original_normalize = setfeat_tf.Preprocessing.normalize

    def count_images(self, pixels):
        with tf.control_dependencies([tf.numpy_function(image_counts.append, [tf.shape(pixels)[0]], [])]):
            return original_normalize(self, tf.identity(pixels))

    flags = (f"--backbone={tmp_path / 'network.keras'}", "--mappers=1-2", "--pretrain_epochs=0", "--episodic_epochs=3")
    with monkeypatch.context() as patch:
        patch.setattr(setfeat_tf.Preprocessing, "normalize", count_images)
        train_tiny_run(tiny_data, tmp_path / "run", *flags)
    (tmp_path / "network.keras").unlink()
    assert sum(image_counts) == len(list(tiny_data.rglob("*.png")))
    assert read_logged_steps(tmp_path / "run")["validation/accuracy"] == [0, 3, 6, 9]
    np.testing.assert_equal(list(read_final_state(tmp_path / "run").values())[:4], network.get_weights())
    assert setfeat_tf.load(tmp_path / "run").embed(create_image(0, 0)).shape == (1, 3, 12)


def test_keras_model_is_fine_tuned_as_a_copy(tmp_path):
    network = create_two_stage_network()
    original_weights = network.get_weights()
    data = tf.data.Dataset.from_tensor_slices((IMAGES, LABELS))
    setfeat_tf.train_model(data, tmp_path, backbone=network, freeze_backbone=False, **TINY_SETTINGS)
    np.testing.assert_equal(network.get_weights(), original_weights)
    assert (read_final_state(tmp_path)["0000_kernel"] != original_weights[0]).any()


def test_backbone_file_with_code_is_rejected(tiny_data, tmp_path):
    images = keras.Input((None, None, 3))
    keras.Model(images, keras.layers.Lambda(lambda inputs: inputs)(images)).save(tmp_path / "code.keras")
    with pytest.raises(UserError, match="safe mode"):
        train_tiny_run(tiny_data, tmp_path / "run", f"--backbone={tmp_path / 'code.keras'}", "--mappers=1")


def test_student_trains_on_unlabeled_images_and_inherits_the_card(tmp_path):
    for index in range(72):
        write_file(tmp_path / "photos" / f"{index}.png", encode_image(create_image(index % 6, index)))
    flags = ("--teacher=setfeat4-mini", "--episodic_epochs=0", "--pretrain_epochs=1")
    result = train_tiny_run(tmp_path / "photos", tmp_path / "run", *flags)
    assert read_logged_steps(tmp_path / "run")["pretrain/loss_distillation"] == [3]
    assert set(setfeat_tf.load("setfeat4-mini").card["base_classes"]) < set(result.model.card["base_classes"])
    assert "ImageNet" in result.model.card["terms"][0]


def test_unknown_setting_is_rejected(tmp_path):
    with pytest.raises(UserError, match="Unknown settings: epochs"):
        setfeat_tf.train_model("glyphs", tmp_path, epochs=3)


def test_script_shows_progress_without_tensorflow_warnings(tmp_path, monkeypatch, capsys, caplog):
    class WarnAsTensorFlow(setfeat_tf.Callback):
        def on_validation(self, state, score):
            tf.get_logger().warning("triggered tf.function retracing")
            state.stop_requested = True

    package_logger = logging.getLogger("setfeat_tf")
    monkeypatch.setattr(package_logger, "propagate", False)  # As in a script, no handler receives its messages.
    monkeypatch.setattr(package_logger, "handlers", [])
    caplog.set_level(logging.WARNING, "tensorflow")
    caplog.set_level(logging.NOTSET, "setfeat_tf")
    settings = TINY_SETTINGS | {"mappers": "1-0-0-0", "pretrain_epochs": 0}
    setfeat_tf.train_model((IMAGES, LABELS), tmp_path, callbacks=[WarnAsTensorFlow()], **settings)
    assert capsys.readouterr().err.count("episodic epoch 1/1: validation") == 1
    assert "retracing" not in caplog.text
    assert (package_logger.level, package_logger.handlers) == (logging.NOTSET, [])


def test_run_that_recorded_earlier_fingerprints_resumes(tiny_data, tmp_path):
    model_path = write_model(tmp_path / "model.npz", layout=(1, 1, 0, 0))
    flags = (f"--init_from={model_path}", f"--teacher={model_path}", "--pretrain_epochs=0")
    run_directory = RunDirectory(tmp_path / "run")
    config = parse_train_config(f"--data_dir={tiny_data}", f"--run_dir={run_directory.path}", *flags)
    checksums = dict.fromkeys(("--init_from", "--teacher"), setfeat_tf.load(model_path).stored.legacy_fingerprint)
    run_directory.path.mkdir()
    run_directory.write_record(RunRecord(config.to_json(), {}, checksums))

    class StopAtStart(setfeat_tf.Callback):
        def on_phase_begin(self, state):
            state.stop_requested = True

    assert train_tiny_run(tiny_data, run_directory.path, *flags, callbacks=[StopAtStart()]).evaluation is None
    assert run_directory.read_record(config).checksums.items() >= checksums.items()
