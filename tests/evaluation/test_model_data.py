import json
import shutil

import numpy as np
import pytest

import setfeat_tf
from setfeat_tf.errors import UserError
from setfeat_tf.evaluation.evaluator import evaluate_model
from tests.helpers.fixtures import ROOT, create_image, encode_image, write_classes, write_file
from tests.helpers.untrained_models import write_model

SETTINGS = {"episodes": 20, "precision": "float32"}
CLASS_NAMES = [f"class{index:03d}" for index in range(20)]


@pytest.fixture(scope="module")
def unsplit_directory(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("unsplit"), range(20), 2)


def get_test_classes(result):
    return result.data["splits"]["test"]["class_names"]


def test_derived_split_excludes_base_classes(unsplit_directory, tmp_path):
    default_classes = get_test_classes(evaluate_model(write_model(tmp_path / "a.npz"), unsplit_directory, **SETTINGS))
    model_path = write_model(tmp_path / "b.npz", card={"base_classes": default_classes[:2]})
    result = evaluate_model(model_path, unsplit_directory, **SETTINGS)
    assert set(get_test_classes(result)).isdisjoint(default_classes[:2])
    assert result.ways == 5


def test_comparison_excludes_training_and_validation_classes_of_every_model(unsplit_directory, tmp_path):
    class_splits = [
        {"train": CLASS_NAMES[:5], "val": CLASS_NAMES[5:8], "test": CLASS_NAMES[8:14]},
        {"train": CLASS_NAMES[8:10], "val": CLASS_NAMES[10:11], "test": CLASS_NAMES[11:14] + CLASS_NAMES[4:6]},
    ]
    model_paths = [
        write_model(tmp_path / f"{index}.npz", card={"base_classes": split["train"], "class_split": split})
        for index, split in enumerate(class_splits)
    ]
    comparison = evaluate_model(model_paths, unsplit_directory, **SETTINGS)
    assert [get_test_classes(result) for result in comparison.results.values()] == [CLASS_NAMES[11:14]] * 2


@pytest.mark.parametrize(
    "select_model",
    [str, lambda directory: directory / "pretrained.npz", setfeat_tf.load],
    ids=["run_directory", "model_file", "loaded_model"],
)
def test_version_1_run_supplies_class_split(unsplit_directory, select_model):
    run_directory = ROOT / "tests" / "samples" / "v1" / "run"
    expected = json.loads((run_directory / "run.json").read_text())["data"]["splits"]["test"]["class_names"]
    assert get_test_classes(evaluate_model(select_model(run_directory), unsplit_directory, **SETTINGS)) == expected


def test_foreign_run_json_is_ignored(unsplit_directory, tmp_path):
    write_file(tmp_path / "run.json", '{"tool": "other"}')
    model_path = write_model(tmp_path / "model.npz", card={"base_classes": CLASS_NAMES[:10]})
    assert set(get_test_classes(evaluate_model(model_path, unsplit_directory, **SETTINGS))) <= set(CLASS_NAMES[10:])


def test_given_test_split_excludes_base_classes(tiny_data, tmp_path):
    model_path = write_model(tmp_path / "model.npz", card={"base_classes": ["class006"]})
    result = evaluate_model(model_path, tiny_data, **SETTINGS)
    assert (result.ways, result.classes_seen_in_training) == (2, 0)
    assert result.data["excluded_base_classes"] == ["class006"]


def test_split_of_only_base_classes_requires_include_base_classes(tiny_data, tmp_path):
    model_path = write_model(tmp_path / "model.npz", card={"base_classes": CLASS_NAMES})
    with pytest.raises(UserError, match="3 of the 3 test classes .* `include_base_classes`"):
        evaluate_model(model_path, tiny_data, **SETTINGS)
    result = evaluate_model(model_path, tiny_data, include_base_classes=True, **SETTINGS)
    assert (result.ways, result.classes_seen_in_training) == (3, 3)


def test_copy_of_support_image_is_never_a_query(tmp_path):
    # Each image is nearest to an image of the other class, so only a copy could be classified correctly.
    for class_name, brightness in (("a", 0), ("b", 4)):
        for index in range(2):
            path = tmp_path / "data" / class_name / f"{index}.png"
            write_file(path, encode_image(create_image(index, 0) // 2 + brightness))
            shutil.copy(path, path.with_stem(f"{index} copy"))
    settings = SETTINGS | {"shots": 1, "queries": 1, "episodes": 50}
    model_path = write_model(tmp_path / "model.npz")
    result = evaluate_model(model_path, tmp_path / "data", **settings)
    assert result.data["splits"]["test"]["duplicate_images"] == 4
    assert result.episode_accuracies[1].max() <= 50


@pytest.fixture(scope="module")
def cub_directory(tmp_path_factory):
    """Images of noise, in which only the pixels inside the bounding box depend on the class."""
    directory = tmp_path_factory.mktemp("cub")
    rng = np.random.default_rng(0)
    images = [(class_id, f"{class_id:03d}.bird/{index}.png") for class_id in range(1, 9) for index in range(3)]
    for image_id, (class_id, name) in enumerate(images, 1):
        pixels = create_image(100 + image_id, 0, (64, 64)).copy()
        pixels[:8, :8] = create_image(class_id, 0, (8, 8)) // 2 + rng.integers(0, 3, (8, 8, 3), np.uint8)
        write_file(directory / "images" / name, encode_image(pixels))
    write_file(directory / "classes.txt", "".join(f"{index} {index:03d}.bird\n" for index in range(1, 9)))
    for stem, template in (("images", "{1}"), ("image_class_labels", "{0}"), ("bounding_boxes", "0 0 8 8")):
        lines = [f"{image_id} {template.format(*image)}\n" for image_id, image in enumerate(images, 1)]
        write_file(directory / f"{stem}.txt", "".join(lines))
    return directory


@pytest.fixture(scope="module")
def box_model_path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "model.npz", card={"settings": {"crop_boxes": True}})


def test_crop_boxes_defaults_to_each_model_setting(cub_directory, box_model_path, tmp_path):
    comparison = evaluate_model([box_model_path, write_model(tmp_path / "model.npz")], cub_directory, **SETTINGS)
    cropped, uncropped = comparison.results.values()
    assert (cropped.beyond_paper, cropped.accuracy[1]) == ({"crop_boxes": True}, 100)
    assert uncropped.beyond_paper == {}
    assert uncropped.accuracy[1] < 100


def test_crop_boxes_setting_overrides_model_setting(cub_directory, box_model_path):
    assert not evaluate_model(box_model_path, cub_directory, crop_boxes=False, **SETTINGS).data["crop_boxes"]


def test_model_trained_on_boxes_accepts_data_without_boxes(tiny_data, box_model_path):
    assert not evaluate_model(box_model_path, tiny_data, **SETTINGS).data["crop_boxes"]
