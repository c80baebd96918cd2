"""Writes one small data set in each supported layout, and compares what is read back."""

import json
import pickle

import numpy as np

from setfeat_tf.config.data import DataConfig
from setfeat_tf.data import cache
from setfeat_tf.data.sources import SPLIT_NAMES, load_dataset
from setfeat_tf.images.resize_spec import ResizeSpec
from tests.helpers.fixtures import create_image, encode_image, write_classes, write_file

CLASS_INDICES = {"train": (0, 2, 4, 6), "val": (1, 5), "test": (3, 7)}  # The paper's rule for CUB gives the same.
IMAGES_PER_CLASS = 3
ROBOFLOW_NAMES = {"val": "valid"}


def load_path(path, split_names=SPLIT_NAMES, **settings):
    return load_dataset(DataConfig.from_settings({"data_dir": path, **settings}), split_names)


def group_pixels_by_class(split):
    pixels = cache.load_pixels(split, ResizeSpec(20))
    return {frozenset(image.tobytes() for image in pixels[split.labels == label]) for label in set(split.labels)}


def get_expected_groups(split_name):
    return {
        frozenset(create_image(class_index, index).tobytes() for index in range(IMAGES_PER_CLASS))
        for class_index in CLASS_INDICES[split_name]
    }


def list_examples(split_name):
    """Returns (class name, file name, pixels) for each image, with the classes interleaved."""
    return [
        (f"{class_index:03d}.bird", f"{class_index}_{index}.png", create_image(class_index, index))
        for index in range(IMAGES_PER_CLASS)
        for class_index in CLASS_INDICES[split_name]
    ]


def create_arrays(split_name):
    """Returns the images, their integer labels and the class names."""
    names, _, images = zip(*list_examples(split_name))
    class_names = sorted(set(names))
    return np.stack(images), [class_names.index(name) for name in names], class_names


def write_images(root, pattern, split_directories=None):
    for split_name in SPLIT_NAMES:
        directory = (split_directories or {}).get(split_name, split_name)
        for label, name, pixels in list_examples(split_name):
            write_file(root / pattern.format(split=directory, label=label, name=name), encode_image(pixels))


def write_label_files(root, pattern, heading, row):
    for split_name in SPLIT_NAMES:
        rows = [row.format(label=label, name=name) for label, name, _ in list_examples(split_name)]
        write_file(root / pattern.format(split=split_name), "\n".join([heading, *rows]))


def write_split_directories(root):
    write_images(root, "{split}/{label}/{name}")
    write_classes(root / "val_pre", [1], 2)
    ignored_paths = (
        ".DS_Store",
        "train/Thumbs.db",
        "train/000.bird/._0_0.png",
        "__MACOSX/a/b.png",
        "val/001.bird/a.txt",
    )
    for path in ignored_paths:
        write_file(root / path, b"\0\5\26\7")


def write_archive_directory(root):
    write_images(root / "cifar", "meta-{split}/{label}/{name}")


def write_omniglot(root):
    split_directories = {"train": "images_background", "test": "images_evaluation"}
    write_images(root, "{split}/{label}/character01/{name}", split_directories)


def write_kaggle_split_directories(root):
    write_images(root, "seg_{split}/seg_{split}/{label}/{name}")
    write_file(root / "seg_pred" / "seg_pred" / "0.png", encode_image(create_image(9, 0)))


def write_hugging_face_csv(root):
    write_images(root, "{split}/{name}")
    write_label_files(root, "{split}/metadata.csv", "file_name,label", "{name},{label}")


def write_hugging_face_jsonl(root):
    write_images(root / "data", "{split}/images/{name}")
    write_label_files(
        root / "data", "{split}/metadata.jsonl", "", '{{"file_name": "images/{name}", "label": "{label}"}}'
    )


def write_roboflow(root):
    write_images(root, "{split}/{name}", ROBOFLOW_NAMES)
    write_file(root / "README.roboflow.txt", "Exported data")
    class_names = [f"{class_index:03d}.bird" for class_index in range(8)]
    for split_name in SPLIT_NAMES:
        rows = [["filename", *class_names]]
        for label, name, _ in list_examples(split_name):
            rows.append([name, *(str(int(label == class_name)) for class_name in class_names)])
        write_file(root / ROBOFLOW_NAMES.get(split_name, split_name) / "_classes.csv", "\n".join(map(", ".join, rows)))


def write_ravi_csv(root):
    write_images(root, "images/{name}")
    write_label_files(root, "{split}.csv", "filename,label", "{name},{label}")


def write_feat_csv(root):
    write_images(root, "images/{name}")
    write_label_files(root, "split/{split}.csv", "filename, label, concept_label", "{name},{label}" + ",7" * 28)


def write_easyfsl_csv(root):
    write_images(root, "{label}/{name}")
    write_label_files(root, "{split}.csv", "class_name,image_name", "{label},{name}")


def write_single_csv(root):
    write_images(root, "photos/{name}")
    rows = [f"photos/{name},{label},{split}" for split in SPLIT_NAMES for label, name, _ in list_examples(split)]
    write_file(root / "labels.csv", "\n".join(["path,label,split", *rows]))


def write_class_dict_pickles(root):
    for split_name, file_name in zip(SPLIT_NAMES, ("train", "validation", "test")):
        images, labels, class_names = create_arrays(split_name)
        class_dict = {name: np.flatnonzero(np.equal(labels, index)).tolist() for index, name in enumerate(class_names)}
        content = {"image_data": images, "class_dict": class_dict}
        write_file(root / f"mini-imagenet-cache-{file_name}.pkl", pickle.dumps(content, 2))
    write_file(root / "mini-imagenet-bookkeeping-train.pkl", b"not read")


def write_category_split_pickles(root):
    split_by_file_name = {f"train_phase_{name}": "train" for name in SPLIT_NAMES} | {"val": "val", "test": "test"}
    for file_name, split_name in split_by_file_name.items():
        images, labels, _ = create_arrays(split_name)
        content = {"data": images, "labels": labels}
        write_file(root / f"miniImageNet_category_split_{file_name}.pickle", pickle.dumps(content, 5))


def write_png_pickles(root):
    for split_name in SPLIT_NAMES:
        images, labels, class_names = create_arrays(split_name)
        png_files = [np.frombuffer(encode_image(image), np.uint8)[:, None] for image in images]
        write_file(root / f"tiered-imagenet-{split_name}_images_png.pkl", pickle.dumps(png_files, 3))
        content = {"label_specific": np.array(labels), "label_specific_str": class_names}
        write_file(root / f"tiered-imagenet-{split_name}_labels.pkl", pickle.dumps(content))


def write_bgr_npz(root):
    for split_name in SPLIT_NAMES:
        images, labels, _ = create_arrays(split_name)
        write_file(root / f"{split_name}_labels.pkl", pickle.dumps({"labels": list(np.array(labels))}))
        np.savez(root / f"{split_name}_images.npz", images=images[..., ::-1])


def write_official_cub(root):
    write_images(root, "CUB_200_2011/images/{label}/{name}")
    examples = dict(enumerate((example for split_name in SPLIT_NAMES for example in list_examples(split_name)), 1))
    lines_by_file = {
        "classes": [f"{class_index + 1} {class_index:03d}.bird" for class_index in range(8)],
        "images": [f"{image_id} {label}/{name}" for image_id, (label, name, _) in examples.items()],
        "image_class_labels": [f"{image_id} {int(label[:3]) + 1}" for image_id, (label, *_) in examples.items()],
        "bounding_boxes": [f"{image_id} 2.0 4.0 10.0 10.0" for image_id in examples],
    }
    for name, lines in lines_by_file.items():
        write_file(root / "CUB_200_2011" / f"{name}.txt", "\n".join(lines) + "\n")


def write_json_manifests(root):
    write_images(root, "images/{label}/{name}")
    for split_name, file_name in zip(SPLIT_NAMES, ("base", "val", "novel")):
        manifest = {
            "label_names": [f"{class_index:03d}.bird" for class_index in range(8)],
            "image_names": [f"/elsewhere/CUB/images/{label}/{name}" for label, name, _ in list_examples(split_name)],
            "image_labels": [int(label[:3]) for label, *_ in list_examples(split_name)],
        }
        write_file(root / f"{file_name}.json", json.dumps(manifest))


def write_cifar_fs(root):
    write_images(root, "data/{label}/{name}")
    for split_name in SPLIT_NAMES:
        _, _, class_names = create_arrays(split_name)
        write_file(root / "splits" / "bertinetto" / f"{split_name}.txt", "\n".join(class_names))
