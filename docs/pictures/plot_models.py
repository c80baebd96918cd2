"""Draws models.png from the tables of accuracy.md and performance.md.

python docs/pictures/plot_models.py
"""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

_DOCS_DIRECTORY = Path(__file__).parents[1]
# Each peer's row title in accuracy.md, and the model whose row in performance.md has its time in transformers.
_PEERS = {"DINOv2 with logistic regression": "dinov2-small", "SigLIP 2 with names": "siglip2-base"}
_BATCH_COLUMN = 4
_PEER_BATCH_COLUMN = 5


def read_rows(page_name: str) -> dict[str, list[str]]:
    """Returns the cells of each table row of a page, by the first cell. The first row with a title is kept."""
    lines = (_DOCS_DIRECTORY / page_name).read_text().replace("`", "").splitlines()
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines if line.startswith("|")]
    return {row[0]: row for row in reversed(rows)}


def main() -> None:
    accuracy_rows, speed_rows = read_rows("accuracy.md"), read_rows("performance.md")
    times = {name: float(row[_BATCH_COLUMN]) for name, row in speed_rows.items() if f"1-shot: {name}" in accuracy_rows}
    times |= {name: float(speed_rows[model_name][_PEER_BATCH_COLUMN]) for name, model_name in _PEERS.items()}
    figure = Figure((11, 4.6), layout="constrained")
    for shots, axes in zip((1, 5), figure.subplots(1, 2)):
        for name, milliseconds in times.items():
            accuracy = float(accuracy_rows[f"{shots}-shot: {name}"][-1].split()[0])
            marker, color = ("s", "#b3590a") if name in _PEERS else ("o", "#1a5fb4")
            axes.plot(milliseconds, accuracy, marker, color=color)
            axes.annotate(
                name, (milliseconds, accuracy), (0, 6), textcoords="offset points", ha="center", size=9, color=color
            )
        axes.set(xscale="log", xlabel="Milliseconds an image", ylabel="Accuracy, %", title=f"{shots}-shot")
        axes.set_xticks([50, 100, 200, 400])
        axes.xaxis.set_major_formatter(ScalarFormatter())
        axes.minorticks_off()
        axes.margins(0.17, 0.1)
        axes.grid(alpha=0.25)
    figure.savefig(Path(__file__).with_name("models.png"), dpi=90, metadata={"Software": None})


if __name__ == "__main__":
    main()
