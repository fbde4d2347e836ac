"""The public `coverage` function."""

from collections.abc import Sequence
from typing import Any, Literal

import pandas as pd

from oneshot.data import load_dataset
from oneshot.evaluation.coverage import check_ratios, compute_coverage
from oneshot.files import PathLike
from oneshot.progress import Reporter


def coverage(
    dataset: Any,
    *,
    ratios: Sequence[float] = (0.1, 0.2, 0.5),
    split: Literal["test", "valid"] = "test",
    limit: int | None = None,
    data_dir: PathLike | None = None,
    columns: str | None = None,
    header: bool | None = None,
    encoding: str | None = None,
    where: str | Sequence[str] | None = None,
    reporter: Reporter | None = None,
) -> pd.DataFrame:
    """Measures the fraction of held-out answers that each sampling heuristic includes in the subgraph.

    Subgraphs are sampled from the training graph, for both the head and the tail of each triple.

    Args:
        dataset: As for `oneshot.train`.
        ratios: The subgraph sizes, as fractions of all entities.
        split: The split to take the queries from. Use "valid" to choose a ratio.
        limit: Use only `limit` triples of the split: the first, or on OGB datasets a fixed random sample.
        data_dir, columns, header, encoding, where: How to find and read `dataset`; see
            `oneshot.data.load_dataset`.
        reporter: Receives notes on the dataset, and progress updates.

    Returns:
        A table with one row for each heuristic and one column for each ratio.

    Example:
        >>> coverage("demo", ratios=[0.1, 0.5], limit=10).columns.tolist()
        [0.1, 0.5]
    """
    check_ratios(ratios)  # Before loading, which can take minutes.
    reporter = reporter or Reporter()
    graph = load_dataset(
        dataset,
        data_dir=data_dir,
        columns=columns,
        header=header,
        encoding=encoding,
        where=where,
        progress=reporter.count,
    )
    for message in graph.summary():
        reporter.note(message)
    return compute_coverage(graph, ratios=ratios, split=split, limit=limit, reporter=reporter)
