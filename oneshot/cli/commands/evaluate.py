"""`oneshot evaluate` and `oneshot coverage`."""

from pathlib import Path
from typing import Annotated, Any, Literal, cast

from typer import Option

import oneshot
from oneshot.cli import options, output


def evaluate_run(
    run_path: options.RunPath,
    split: options.Split = "test",
    side: Annotated[str, Option(help="Which endpoint to predict: both, head or tail.")] = "both",
    dataset: Annotated[str | None, Option(help="Evaluate on another graph with the same relations.")] = None,
    limit: options.Limit = None,
    by_relation: Annotated[bool, Option("--by-relation", help="Add the metrics of each relation.")] = False,
    by_side: Annotated[bool, Option("--by-side", help="Add the metrics of tails and of heads.")] = False,
    cold_start: Annotated[
        bool, Option("--cold-start", help="Add the metrics of entities outside the largest component.")
    ] = False,
    as_json: options.AsJson = False,
    device: options.Device = "auto",
    data_directory: options.DataDirectory = None,
    columns: options.Columns = None,
    header: options.Header = None,
    encoding: options.Encoding = None,
    where: options.Where = None,
) -> None:
    """Rank held-out answers: MRR and Hits."""
    from oneshot.cli.progress import TerminalReporter
    from oneshot.runtime.distributed import destroy_distributed, get_torchrun_rank

    run = oneshot.load(run_path, device=device)
    with TerminalReporter() as reporter:
        # `Run.evaluate` validates `split` and `side`.
        metrics = run.evaluate(
            cast(Literal["test", "valid"], split),
            side=cast(Literal["both", "head", "tail"], side),
            limit=limit,
            cold_start=cold_start,
            dataset=dataset,
            data_dir=data_directory,
            columns=columns,
            header=header,
            encoding=encoding,
            where=where,
            reporter=reporter,
            distributed=True,
        )
    destroy_distributed()
    if get_torchrun_rank():  # Only rank 0 prints.
        return
    report = _build_metrics_report(metrics, by_relation=by_relation, by_side=by_side, cold_start=cold_start)
    if as_json:
        output.print_json(report)
    else:
        output.print_metrics(report, run.graph.vocabulary.relation_labels)


def measure_coverage(
    dataset: options.Dataset,
    ratios: Annotated[
        list[float] | None,
        Option("--ratio", help="A fraction of all entities. May be repeated. [default: 0.1, 0.2, 0.5]"),
    ] = None,
    split: options.Split = "test",
    limit: options.Limit = None,
    plot_path: Annotated[
        Path | None, Option("--plot", help="Also plot the table, as a .png, .svg or .pdf file.")
    ] = None,
    as_json: options.AsJson = False,
    data_directory: options.DataDirectory = None,
    columns: options.Columns = None,
    header: options.Header = None,
    encoding: options.Encoding = None,
    where: options.Where = None,
) -> None:
    """Count the answers inside the subgraph, by heuristic and ratio."""
    from oneshot.cli.progress import TerminalReporter
    from oneshot.files import expand_path
    from oneshot.report.output_file import check_output_path
    from oneshot.report.plots import PLOT_SUFFIXES, plot_coverage

    if plot_path:
        plot_path = expand_path(plot_path)
        check_output_path(plot_path, PLOT_SUFFIXES)
    coverage_options: dict[str, Any] = {"split": split, "limit": limit}
    if ratios:
        coverage_options["ratios"] = ratios
    with TerminalReporter() as reporter:
        table = oneshot.coverage(
            dataset,
            data_dir=data_directory,
            columns=columns,
            header=header,
            encoding=encoding,
            where=where,
            reporter=reporter,
            **coverage_options,
        )
    if as_json:
        output.print_json(table.to_dict("index"))
    else:
        output.print_coverage(table)
    if plot_path:
        plot_coverage(table, plot_path)


def _build_metrics_report(
    metrics: "oneshot.Metrics", *, by_relation: bool = False, by_side: bool = False, cold_start: bool = False
) -> dict[str, Any]:
    """Returns the JSON object of `metrics` with the requested breakdowns. `by_side` also splits relations."""
    report = metrics.to_dict()
    if by_relation:
        report["by_relation"] = {
            name: _build_metrics_report(subset, by_side=by_side)
            for name, subset in metrics.by_relation.items()
        }
    if by_side:
        report["by_side"] = {name: subset.to_dict() for name, subset in metrics.by_side.items()}
    if cold_start:
        report["cold_start"] = {name: subset.to_dict() for name, subset in metrics.cold_start.items()}
    return report
