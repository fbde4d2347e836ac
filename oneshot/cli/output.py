"""The forms in which results are printed. Names are always printed as plain text."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oneshot import result_format as columns
from oneshot.cli.streams import escape_control_characters, is_stdout_regular_file, print_message, print_result
from oneshot.errors import OneshotError
from oneshot.explain.explanation import Explanation
from oneshot.formatting import format_entity, format_labeled_name

if TYPE_CHECKING:
    import pandas as pd

# Lines that go to a file or a pipe are not wrapped.
UNWRAPPED_CONSOLE_WIDTH = 100_000

_METRIC_HEADERS = {
    "mrr": "MRR",
    "hits@1": "Hits@1",
    "hits@3": "Hits@3",
    "hits@10": "Hits@10",
    "coverage": "coverage",
    "frequency_baseline_mrr": "frequency MRR",
}
# The columns of a result table that a terminal shows, in order. A result has four of the first five.
_TERMINAL_COLUMNS = (
    columns.RANK,
    columns.HEAD,
    columns.RELATION,
    columns.TAIL,
    columns.STATUS,
    columns.SCORE,
    columns.PROBABILITY,
    columns.PATH_COUNT,
    columns.ACCEPTED,
    columns.KNOWN,
    columns.PATH,
)
_NUMBER_FORMATS = {columns.SCORE: ".2f", columns.PROBABILITY: ".3g"}


def print_json(value: Any) -> None:
    """Prints `value` as indented JSON."""
    print_result(json.dumps(value, indent=2))


def print_table(column_names: Sequence[str], rows: Sequence[Sequence[str]], num_text_columns: int) -> None:
    """Prints an aligned table. Long cells are wrapped, never truncated.

    Args:
        column_names: The header row.
        rows: The formatted cells.
        num_text_columns: How many leading columns are left-aligned. So is a path column; the others are
            right-aligned.
    """
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for index, name in enumerate(column_names):
        is_text = index < num_text_columns or name == columns.PATH
        table.add_column(name, justify="left" if is_text else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(escape_control_characters(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:
        console = Console(width=UNWRAPPED_CONSOLE_WIDTH)
    with console.capture() as capture:
        console.print(table)
    print_result(capture.get(), end="")


def print_metrics(report: dict[str, Any], relation_labels: Mapping[str, str]) -> None:
    """Prints the JSON object of `oneshot evaluate` as a table: one row per subset, then the whole split."""
    side = "both sides" if report["side"] == "both" else f"{report['side']}s"
    named_metrics = [*_iter_subsets(report, relation_labels), (f"{report['split']}, {side}", report)]
    rows = [
        [name, f"{metrics['queries']:,}", *(f"{metrics[key]:.3f}" for key in _METRIC_HEADERS)]
        for name, metrics in named_metrics
    ]
    print_table(["", "queries", *_METRIC_HEADERS.values()], rows, num_text_columns=1)


def print_coverage(table: "pd.DataFrame") -> None:
    """Prints the result of `oneshot.coverage`."""
    column_names = ["heuristic", *(f"{ratio:g}" for ratio in table.columns)]
    rows = [
        [str(heuristic_name), *(f"{coverage:.3f}" for coverage in coverages)]
        for heuristic_name, coverages in table.iterrows()
    ]
    print_table(column_names, rows, num_text_columns=1)


def print_triples(table: "pd.DataFrame") -> None:
    """Prints the result of `Run.predict` or `Run.proposed`, with each label after its name."""
    column_names = [name for name in _TERMINAL_COLUMNS if name in table]
    if columns.KNOWN in table and not table[columns.KNOWN].any():
        column_names.remove(columns.KNOWN)
    rows = [[_format_cell(record, name) for name in column_names] for record in table.to_dict("records")]
    print_table(column_names, rows, num_text_columns=4)


def print_explanations(explanations: Sequence[Explanation]) -> None:
    """Prints the result of `Run.explain`: each answer, followed by its paths and their weights."""
    for number, explanation in enumerate(explanations, 1):
        labels = explanation.labels
        head = format_entity(explanation.head, labels)
        tail = format_entity(explanation.tail, labels)
        lines = [f"{number}. {head} --{explanation.relation_text}--> {tail}", f"   {explanation.summary}"]
        lines += [f"   {path.weight_text:>5}  {path.format_steps(labels)}" for path in explanation.paths]
        if explanation.likeness:
            lines.append(f"   {explanation.reason}")
            lines.append(f"          {explanation.likeness.format_steps(labels)}")
        if number > 1:
            print_result("")
        print_result(escape_control_characters("\n".join(lines)))


def check_result_path(output_path: Path | None, as_json: bool) -> None:
    """Raises `OneshotError` if `--out` is unusable. Call it before computing the result."""
    if output_path is None:
        return
    from oneshot.report.table_writer import check_table_path

    if as_json and output_path.suffix.lower() != ".json":
        raise OneshotError(f"With --json, --out must end in .json, got {output_path}.")
    check_table_path(output_path)


def write_result(
    parts: Iterable["pd.DataFrame"], output_path: Path | None, *, as_json: bool, align_columns: bool
) -> None:
    """Saves or prints a result table.

    Args:
        parts: The consecutive parts of the table.
        output_path: The file to write, or None to print the table.
        as_json: Whether to print JSON.
        align_columns: Whether to print an aligned table instead of TSV. It requires a single part.
    """
    from oneshot.report.table_writer import iter_table_text, save_table

    if output_path:
        save_table(parts, output_path)
        print_message(f"Wrote {output_path}.")
    elif align_columns and not as_json:
        (table,) = parts
        print_triples(table)
    else:
        may_reach_terminal = not is_stdout_regular_file()
        for text in iter_table_text(parts, ".json" if as_json else ".tsv"):
            if may_reach_terminal:
                # Tabs are control characters too, but here they are the delimiters.
                text = "\t".join(map(escape_control_characters, text.split("\t")))
            print_result(text, end="")


def _iter_subsets(
    report: dict[str, Any], relation_labels: Mapping[str, str], indent: str = ""
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the row name and the metrics of each subset in the breakdowns of `report`, depth first."""
    breakdowns = {key: value for key, value in report.items() if isinstance(value, dict)}
    for key, breakdown in breakdowns.items():
        for name, subset in breakdown.items():
            label = relation_labels.get(name) if key == "by_relation" else None
            yield indent + format_labeled_name(name, label), subset
            yield from _iter_subsets(subset, relation_labels, indent + "  ")


def _format_cell(record: Mapping[Any, Any], column_name: str) -> str:
    value = record[column_name]
    if isinstance(value, bool):
        return "yes" if value else ""
    label = record.get(columns.LABEL_COLUMNS.get(column_name))
    if label:
        return format_labeled_name(value, label)
    return format(value, _NUMBER_FORMATS.get(column_name, ""))
