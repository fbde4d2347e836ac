"""`oneshot tune`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import oneshot
from oneshot.cli import options, streams
from oneshot.errors import OneshotError


def tune_settings(
    dataset: options.Dataset,
    output_directory: Annotated[
        Path | None, Option("--out", help="The search directory. [default: a new one under runs/]")
    ] = None,
    model: options.Model = None,
    minutes: Annotated[float, Option(help="The budget of the whole search.")] = 60,
    trial_minutes: Annotated[
        float | None, Option(help="The budget of one trial. [default: about a twelfth]")
    ] = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
    resume: Annotated[bool, Option("--resume", help="Resume the search.")] = False,
    device: options.Device = "auto",
    data_directory: options.DataDirectory = None,
    columns: options.Columns = None,
    header: options.Header = None,
    encoding: options.Encoding = None,
    where: options.Where = None,
) -> None:
    """Search for settings, and print the path of a config for train."""
    from oneshot.cli.progress import TerminalReporter

    overrides = options.collect_setting_overrides(assignments, model=model)
    if "minutes" in overrides:
        raise OneshotError(
            f"tune does not accept --set minutes={overrides['minutes']}. "
            "Give the budget as --minutes for the search, or --trial-minutes for each trial."
        )
    with TerminalReporter() as reporter:
        result = oneshot.tune(
            dataset,
            minutes=minutes,
            trial_minutes=trial_minutes,
            out=output_directory,
            config=config,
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
    streams.print_message(f"The best of {result.trials} trials had validation MRR {result.valid_mrr:.3f}.")
    streams.print_result(str(result.config))
