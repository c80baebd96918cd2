"""The variants that the paper compares, with its published accuracies."""

from typing import NamedTuple

from setfeat_tf.config.analysis import REFERENCE_MAPPERS, REFERENCE_METRIC

_PUBLISHED_SHOTS = (1, 5)


class Variant(NamedTuple):
    """The training settings that a study varies."""

    mappers: str = REFERENCE_MAPPERS
    metric: str = REFERENCE_METRIC
    top_m: int | None = None


class PublishedTable(NamedTuple):
    """One table of the paper.

    Attributes:
        data_description: The data that it was measured on.
        accuracies: The 5-way accuracy at 1 and 5 shots, by row name.
    """

    data_description: str
    accuracies: dict[str, tuple[float, float]]

    def get_accuracy(self, row_name: str, shots: int) -> float | None:
        """Returns the published accuracy, or `None` if the table has no such entry."""
        return dict(zip(_PUBLISHED_SHOTS, self.accuracies.get(row_name, ()))).get(shots)


class Study(NamedTuple):
    """One ablation study.

    Attributes:
        variants: The variants, by row name. One of them is `REFERENCE_VARIANT`.
        default_table: The paper's table for this study.
        cub_table: The table to show instead when the data is CUB, if the paper has one.
    """

    variants: dict[str, Variant]
    default_table: PublishedTable
    cub_table: PublishedTable | None = None


REFERENCE_VARIANT = Variant()
_PROTONET_VARIANT = Variant("0-0-0-0", "euclidean")

STUDIES = {
    "metrics": Study(
        {
            "ProtoNet": _PROTONET_VARIANT,
            "match-sum": Variant(metric="match_sum"),
            "min-min": Variant(metric="min_min"),
            "sum-min": REFERENCE_VARIANT,
        },
        PublishedTable(
            "miniImageNet test classes",
            {
                "ProtoNet": (49.42, 68.20),
                "match-sum": (55.74, 72.18),
                "min-min": (56.22, 72.70),
                "sum-min": (57.18, 73.67),
            },
        ),
        PublishedTable(
            "CUB test classes", {"match-sum": (67.35, 83.82), "min-min": (70.15, 84.94), "sum-min": (72.09, 87.05)}
        ),
    ),
    "layouts": Study(
        {
            "ProtoNet": _PROTONET_VARIANT,
            "0-0-0-1": Variant("0-0-0-1"),
            "1-2-3-4 concat": Variant(metric="concat"),
            "1-1-1-1": Variant("1-1-1-1"),
            "0-0-0-10": Variant("0-0-0-10"),
            "2-2-3-3": Variant("2-2-3-3"),
            "1-2-3-4": REFERENCE_VARIANT,
        },
        PublishedTable(
            "miniImageNet validation classes, with a wider ProtoNet",
            {
                "ProtoNet": (53.51, 71.57),
                "0-0-0-1": (53.55, 71.51),
                "1-2-3-4 concat": (53.56, 71.82),
                "1-1-1-1": (51.11, 69.41),
                "0-0-0-10": (52.90, 69.49),
                "2-2-3-3": (54.73, 71.98),
                "1-2-3-4": (54.71, 71.35),
            },
        ),
    ),
    "top_m": Study(
        {
            "top-1": Variant(metric="min_min"),
            "top-2": Variant(metric="top_m", top_m=2),
            "top-4": Variant(metric="top_m", top_m=4),
            "top-8": Variant(metric="top_m", top_m=8),
            "top-10": REFERENCE_VARIANT,
        },
        PublishedTable(
            "CUB test classes",
            {
                "top-1": (70.15, 84.94),
                "top-2": (70.84, 85.30),
                "top-4": (70.34, 85.95),
                "top-8": (71.47, 86.88),
                "top-10": (72.09, 87.05),
            },
        ),
    ),
}
