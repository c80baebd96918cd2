"""TensorFlow Datasets builders for miniImageNet and tieredImageNet, from learn2learn's public copies."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds

from setfeat_tf.data.readers import pickles
from setfeat_tf.data.split import Split

HOST = "https://zenodo.org/record/7978538/files"


class ClassSplitBuilder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """A data set whose splits share no class. Labels are text, because the class names are in the download."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self) -> tfds.core.DatasetInfo:
        return tfds.core.DatasetInfo(
            builder=self,
            description=self.__doc__,
            features=tfds.features.FeaturesDict({"image": tfds.features.Image(), "label": tfds.features.Text()}),
            supervised_keys=("image", "label"),
            license="ImageNet's terms allow non-commercial research and education only.",
            disable_shuffling=True,
        )

    def _generate_examples(self, split: Split) -> Iterator[tuple[int, dict[str, Any]]]:
        for index, (image, label) in enumerate(zip(split.get_images(), split.labels, strict=True)):
            yield index, {"image": image, "label": split.class_names[label]}


class SetfeatMiniImagenet(ClassSplitBuilder):
    """miniImageNet (Vinyals et al.) at 84x84 pixels, with Ravi and Larochelle's 64 / 16 / 20 classes."""

    def _split_generators(self, manager: tfds.download.DownloadManager) -> dict[str, Any]:
        urls = {split: f"{HOST}/mini-imagenet-cache-{split}.pkl" for split in ("train", "validation", "test")}
        paths = manager.download(urls)
        return {split: self._generate_examples(pickles.read_class_dict(Path(paths[split]))) for split in urls}


class SetfeatTieredImagenet(ClassSplitBuilder):
    """tieredImageNet (Ren et al.) at 84x84 pixels, with 351 / 97 / 160 classes."""

    def _split_generators(self, manager: tfds.download.DownloadManager) -> dict[str, Any]:
        urls = {
            split: [f"{HOST}/tiered-imagenet-{name}_{part}.pkl" for part in ("images_png", "labels")]
            for split, name in (("train", "train"), ("validation", "val"), ("test", "test"))
        }
        paths = manager.download(urls)
        return {split: self._generate_examples(pickles.read_png_list(*map(Path, paths[split]))) for split in urls}
