"""Line plots, drawn without changing Matplotlib's global state."""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from oneshot.files import atomic_path
from oneshot.report.output_file import protect_output_path

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def plot_coverage(table: pd.DataFrame, path: Path) -> None:
    """Plots answer coverage against subgraph size, with one line per heuristic.

    Args:
        table: The result of `oneshot.coverage`: one row per heuristic and one column per node ratio.
        path: The file to write, with a suffix in `PLOT_SUFFIXES`. It may replace only an unedited plot.
    """
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.subplots()
    for heuristic_name, coverages in table[::-1].iterrows():
        axes.plot(table.columns, coverages, marker="o", label=heuristic_name)
    axes.set(xlabel="Fraction of entities in the subgraph", ylabel="Answer coverage", ylim=(0, 1.02))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    with protect_output_path(path, PLOT_SUFFIXES) as temporary_path:
        _save_figure(figure, temporary_path, path.suffix)


def plot_history(rows: list[dict[str, float]], path: Path) -> None:
    """Plots a run's training loss and validation MRR by step, and marks the best checkpoint.

    Args:
        rows: The rows of `history.csv`, with the keys `step`, `loss`, `valid_mrr` and `kept`.
        path: The file to write.
    """
    figure = Figure(figsize=(8, 3.2))
    figure.subplots_adjust(left=0.08, right=0.98, bottom=0.16, top=0.9, wspace=0.22)
    loss_axes, mrr_axes = figure.subplots(1, 2)
    steps = [row["step"] for row in rows]
    for axes, key, title in [(loss_axes, "loss", "Training loss"), (mrr_axes, "valid_mrr", "Validation MRR")]:
        axes.plot(steps, [row[key] for row in rows], marker="o")
        axes.set(xlabel="Step", title=title, xlim=(0, None))
        axes.grid(alpha=0.3)
    saved_rows = [row for row in rows if row["kept"]]
    if saved_rows:
        best_row = saved_rows[-1]
        mrr_axes.plot(best_row["step"], best_row["valid_mrr"], "*", markersize=15, label="Weights kept")
        mrr_axes.legend(frameon=False)
    with atomic_path(path) as temporary_path:
        _save_figure(figure, temporary_path, path.suffix)


def _save_figure(figure: Figure, path: Path, suffix: str) -> None:
    figure.savefig(path, format=suffix[1:].lower(), dpi=150)
