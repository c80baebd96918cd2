"""Assigns classes to train, val and test, for data that does not define those splits."""

import hashlib
import itertools
from collections.abc import Collection, Mapping, Sequence

from setfeat_tf.data.split import Split
from setfeat_tf.errors import UserError, format_truncated_list

MIN_CLASSES = 2
_PREFERRED_MIN_CLASSES = 5
_HELD_OUT_FRACTIONS = {"val": 0.16, "test": 0.2}  # As in miniImageNet.
_SEED = "setfeat-tf 0"  # Stored runs depend on this value.


def split_cub_classes(class_names: Sequence[str], base_classes: Collection[str] = ()) -> dict[str, set[str]]:
    """Applies the paper's rule to the sorted classes: an even index is train, 1 mod 4 is val, and 3 mod 4 is test.

    Classes in `base_classes` are always train.
    """
    sorted_names = sorted(class_names)
    return _complete_split(class_names, {"val": sorted_names[1::4], "test": sorted_names[3::4]}, base_classes)


def split_classes_by_hash(
    class_names: Sequence[str], held_out_names: Sequence[str], base_classes: Collection[str] = ()
) -> dict[str, set[str]]:
    """Assigns classes to the held-out splits in the order of their names' hashes, and the rest to train.

    Args:
        class_names: The classes to assign.
        held_out_names: `val`, `test` or both, in that order.
        base_classes: Classes that a model was trained on. They are always train.

    Returns:
        The class names of each split.

    Raises:
        UserError: If there are fewer than `MIN_CLASSES` classes for each split.
    """
    class_count = len(class_names)
    split_count = len(held_out_names) + 1
    if class_count < MIN_CLASSES * split_count:
        raise UserError(
            f"{class_count} classes are too few to split into train, {' and '.join(held_out_names)}, which requires "
            f"{MIN_CLASSES * split_count}. setfeat_tf.predict classifies any number of classes without training."
        )
    min_size = min(_PREFERRED_MIN_CLASSES, class_count // split_count)
    sizes = {name: max(min_size, round(_HELD_OUT_FRACTIONS[name] * class_count)) for name in held_out_names}
    candidates = sorted(set(class_names).difference(base_classes), key=_hash_class_name)
    if "val" in sizes and "test" in sizes:
        # If `base_classes` leaves too few candidates, both splits shrink in proportion.
        sizes["val"] = min(sizes["val"], len(candidates) * sizes["val"] // sum(sizes.values()))
    remaining = iter(candidates)
    held_out = {name: list(itertools.islice(remaining, size)) for name, size in sizes.items()}
    return _complete_split(class_names, held_out, base_classes)


def apply_recorded_split(
    class_names: Sequence[str],
    held_out_names: Sequence[str],
    recorded_split: Mapping[str, Collection[str]],
    base_classes: Collection[str] = (),
) -> dict[str, set[str]]:
    """Keeps the held-out classes that a run recorded. New classes and those in `base_classes` are train."""
    return _complete_split(class_names, {name: recorded_split.get(name, ()) for name in held_out_names}, base_classes)


def check_disjoint(splits: Mapping[str, Split]) -> None:
    """Raises `UserError` if two of `splits` have a class in common."""
    for (first_name, first), (second_name, second) in itertools.combinations(splits.items(), 2):
        if shared_names := sorted(set(first.class_names) & set(second.class_names)):
            raise UserError(
                f"{first_name} and {second_name} share the classes {format_truncated_list(shared_names)}, but few-shot "
                "learning tests on unseen classes. Put each class in one split, or pass all classes in one directory "
                "or label file to have them split by class."
            )


def _complete_split(
    class_names: Sequence[str], held_out: Mapping[str, Collection[str]], base_classes: Collection[str]
) -> dict[str, set[str]]:
    """Restricts the `held_out` splits to `class_names` outside `base_classes`, and adds the rest as train."""
    novel_names = set(class_names).difference(base_classes)
    classes = {split_name: novel_names.intersection(names) for split_name, names in held_out.items()}
    return {"train": set(class_names).difference(*classes.values()), **classes}


def _hash_class_name(name: str) -> bytes:
    return hashlib.sha256(ascii((_SEED, name)).encode()).digest()
