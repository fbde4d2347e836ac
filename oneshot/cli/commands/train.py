"""`oneshot train`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import oneshot
from oneshot.cli import options, output, streams


def train_model(
    dataset: options.Dataset,
    valid: Annotated[Path | None, Option(help="Validation triples. [default: split off the dataset]")] = None,
    test: Annotated[Path | None, Option(help="Test triples. [default: split off the dataset]")] = None,
    labels: options.Labels = None,
    output_directory: Annotated[
        Path | None, Option("--out", help="The run directory. [default: a new one under runs/]")
    ] = None,
    model: options.Model = None,
    node_ratio: options.NodeRatio = None,
    max_nodes: options.MaxNodes = None,
    edge_ratio: options.EdgeRatio = None,
    minutes: options.Minutes = None,
    steps: options.Steps = None,
    seed: Annotated[int | None, Option(help="Seeds the weights and the queries. [default: 0]")] = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
    weights: Annotated[Path | None, Option(help="Start from a checkpoint of the paper's authors.")] = None,
    resume: Annotated[bool, Option("--resume", help="Resume from the run's last checkpoint.")] = False,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Also log to RUN/tensorboard.")] = False,
    device: options.Device = "auto",
    data_directory: options.DataDirectory = None,
    columns: options.Columns = None,
    header: options.Header = None,
    encoding: options.Encoding = None,
    where: options.Where = None,
) -> None:
    """Train a model, and print the path of its run directory."""
    from oneshot.cli.progress import TerminalReporter
    from oneshot.data import known_name
    from oneshot.runtime.distributed import destroy_distributed, get_torchrun_rank

    overrides = options.collect_setting_overrides(
        assignments,
        model=model,
        node_ratio=node_ratio,
        max_nodes=max_nodes,
        edge_ratio=edge_ratio,
        minutes=minutes,
        steps=steps,
        seed=seed,
    )
    with TerminalReporter() as reporter:
        run = oneshot.train(
            dataset,
            valid=valid,
            test=test,
            labels=labels,
            out=output_directory,
            config=config,
            weights=weights,
            tensorboard=tensorboard,
            resume=resume,
            device=device,
            data_dir=data_directory,
            columns=columns,
            header=header,
            encoding=encoding,
            where=where,
            reporter=reporter,
            **overrides,
        )
    destroy_distributed()
    if get_torchrun_rank():  # Only rank 0 prints.
        return
    streams.print_result(str(run.path))
    if known_name(dataset) == "demo":
        _explain_demo_query(run)


def _explain_demo_query(run: "oneshot.Run") -> None:
    from oneshot.data import DEMO_QUERY

    head, relation = DEMO_QUERY
    streams.print_message(f'Asking: oneshot explain {run.path} --head "{head}" --relation "{relation}" -k 1')
    output.print_explanations(run.explain(head=head, relation=relation, k=1))
