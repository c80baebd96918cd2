"""Creates figures, and saves them as PNG files."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from setfeat_tf.runtime import atomic_files

_MAX_LEGEND_ENTRIES = 20
_MAX_ANNOTATED_MAPPERS = 16


class Grouping(NamedTuple):
    """Assigns points to groups: `indices` `[N]` refer to `names`."""

    indices: np.ndarray
    names: Sequence[str]


def save_figure(figure: Figure, path: Path) -> None:
    """Writes `figure` to `path` atomically, as PNG."""
    with atomic_files.open_atomic(path) as file:
        figure.savefig(file, format="png", dpi=160)


def plot_scatter(points: np.ndarray, groupings: dict[str, Grouping]) -> Figure:
    """Plots `points` `[N, 2]` once for each of `groupings`, whose keys are the titles, with one color per group."""
    figure = Figure((5.4 * len(groupings), 4.4), layout="constrained")
    for axes, (title, grouping) in zip(figure.subplots(1, len(groupings), squeeze=False)[0], groupings.items()):
        handles = [
            axes.scatter(*points[grouping.indices == index].T, s=6, color=color, linewidths=0)
            for index, color in enumerate(_get_colors(len(grouping.names)))
        ]
        if len(handles) <= _MAX_LEGEND_ENTRIES:
            legend = axes.legend(
                handles, grouping.names, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, markerscale=2.5
            )
            for text in legend.get_texts():
                text.set_parse_math(False)  # A class name may contain dollar signs.
        axes.set(title=title, xticks=[], yticks=[])
    return figure


def plot_heatmaps(images: np.ndarray, heatmaps: dict[str, np.ndarray], title: str) -> Figure:
    """Plots one row for each image: the image, then each heatmap overlaid on it with its own color scale.

    Args:
        images: uint8 `[B, size, size, 3]`.
        heatmaps: Non-negative `[B, height, width]` of any resolution, by column title.
        title: The title of the figure.
    """
    column_count = len(heatmaps) + 1
    figure = Figure((1.05 * column_count, 1.05 * len(images) + 0.7), layout="constrained")
    grid = figure.subplots(len(images), column_count, squeeze=False)
    edge = images.shape[1] - 0.5
    for index, image in enumerate(images):
        grid[index, 0].imshow(image)
        for axes, column in zip(grid[index, 1:], heatmaps.values()):
            axes.imshow(image.mean(-1), cmap="gray", vmin=0, vmax=255)
            axes.imshow(
                column[index],
                cmap="inferno",
                vmin=0,
                vmax=float(np.quantile(column[index], 0.995)),
                alpha=0.75,
                extent=(-0.5, edge, edge, -0.5),
                interpolation="bilinear",
            )
    for axes in grid.flat:
        axes.set_axis_off()
    for axes, column_title in zip(grid[0], ["image", *heatmaps]):
        axes.set_title(column_title, fontsize=9)
    figure.suptitle(title, fontsize=11)
    return figure


def plot_match_matrix(match_counts: np.ndarray, mapper_names: Sequence[str]) -> Figure:
    """Plots `match_counts` `[M, M]` as percentages of each row."""
    percentages = 100 * match_counts / match_counts.sum(1, keepdims=True)
    figure = Figure((5.6, 4.8), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(percentages, "Blues", vmin=0, vmax=100), label="% of same-class pairs")
    if len(mapper_names) <= _MAX_ANNOTATED_MAPPERS:
        for row, column in np.argwhere(percentages.round() > 0):
            color = "white" if percentages[row, column] > 55 else "black"
            axes.text(column, row, f"{percentages[row, column]:.0f}", ha="center", va="center", fontsize=8, color=color)
        ticks = range(len(mapper_names))
        axes.set(xticks=ticks, xticklabels=mapper_names, yticks=ticks, yticklabels=mapper_names)
    axes.set(title="Nearest support vector of each query vector", xlabel="support mapper", ylabel="query mapper")
    return figure


def _get_colors(count: int) -> np.ndarray:
    if count <= matplotlib.colormaps["tab10"].N:
        return matplotlib.colormaps["tab10"](np.arange(count))
    return matplotlib.colormaps["turbo"](np.linspace(0, 1, count))
