"""Reads a directory that has a subdirectory for each class, at any depth."""

import logging
from pathlib import Path
from typing import Any

from setfeat_tf.data.labels import normalize_class_name
from setfeat_tf.data.readers import split_names
from setfeat_tf.data.split import Split
from setfeat_tf.errors import UserError, format_truncated_list
from setfeat_tf.images import discovery

logger = logging.getLogger(__name__)


class UnlabeledImagesError(UserError):
    """A directory has images, but neither class subdirectories nor a label file.

    Args:
        directory: The directory.
    """

    def __init__(self, directory: Path) -> None:
        super().__init__(
            f"The images in {directory} have no labels. Put each class's images in its own subdirectory, "
            "or add a label file with the columns path and label."
        )
        self.directory = directory

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.directory,)

    def list_images(self) -> list[str]:
        """Returns the sorted paths of the images in `directory`, at any depth."""
        return sorted(list_images(self.directory))


def list_images(directory: Path) -> list[str]:
    """Returns the paths of the images in `directory`, at any depth."""
    return [path for _, paths in discovery.walk_images(directory) for path in paths]


def list_subdirectories(directory: Path) -> list[Path]:
    """Returns the subdirectories of `directory`, except lost+found, which only root can list."""
    return [path for path in discovery.list_subdirectories(directory) if path.name != "lost+found"]


def list_class_candidates(directory: Path) -> list[Path]:
    """Returns the subdirectories of `directory`, or none if their names only describe splits or containers.

    One split name among other names, as in bus, car and train, is a class.
    """
    subdirectories = list_subdirectories(directory)
    return [] if _are_structural_names([path.name for path in subdirectories]) else subdirectories


def read_class_directories(root: Path) -> Split:
    """Reads the classes below `root`. A class is a directory of images, named by its path relative to `root`.

    Raises:
        UnlabeledImagesError: If there are images, but no directory names a class.
        UserError: If there are no images, or a directory has both images and subdirectories of images.
    """
    (_, root_images), *descendants = discovery.walk_images(root)
    images_by_directory = {directory: images for directory, images in descendants if images}
    if not images_by_directory and not root_images:
        raise UserError(f"{root} contains no images.")
    relative_paths = {directory: directory.relative_to(root) for directory in images_by_directory}
    if not _has_class_names(list(relative_paths.values())):
        raise UnlabeledImagesError(root)
    if root_images:
        _log_skipped("images that are in no class directory", root_images)
    ancestors = {parent for directory in images_by_directory for parent in directory.parents}
    if mixed_directories := sorted(ancestors & images_by_directory.keys()):
        raise UserError(
            f"{mixed_directories[0]} contains both images and subdirectories of images, so its classes are ambiguous."
        )
    if empty := [directory for directory, images in descendants if not images and directory not in ancestors]:
        _log_skipped("directories that contain no images", empty)

    # In <class>/train and <class>/test, the last directory is a split by image, and not part of the class name.
    has_inner_splits = _are_split_names([path.name for path in relative_paths.values()])
    files_by_class: dict[str, list[str]] = {}
    for directory, images in images_by_directory.items():
        class_path = relative_paths[directory]
        if has_inner_splits and len(class_path.parts) > 1 and split_names.get_split_name(class_path.name):
            class_path = class_path.parent
        files_by_class.setdefault(normalize_class_name(class_path.as_posix()), []).extend(images)
    return Split.from_files(files_by_class, str(root))


def _has_class_names(paths: list[Path]) -> bool:
    """Whether the relative `paths` of the image directories name classes, rather than only splits and containers."""
    if _are_split_names([path.as_posix() for path in paths]):
        return False
    if len(paths) == 1 and split_names.get_split_name(paths[0].as_posix()):
        return True  # A single directory such as `train` can be one class to enroll.
    names = {name for path in paths for name in path.parts}
    return not all(split_names.is_container_name(name) or split_names.get_split_name(name) for name in names)


def _are_structural_names(names: list[str]) -> bool:
    return all(map(split_names.is_container_name, names)) or _are_split_names(names)


def _are_split_names(names: list[str]) -> bool:
    """Whether at least half of `names` are split names, of two or more splits. Base and novel are ordinary words."""
    splits = [split_names.get_split_name(name) for name in names if name.lower() not in ("base", "novel")]
    return len(set(splits) - {None}) >= 2 and 2 * sum(split is not None for split in splits) >= len(names)


def _log_skipped(description: str, paths: list[Any]) -> None:
    logger.warning("Skipped %s (%d): %s", description, len(paths), format_truncated_list(paths))
