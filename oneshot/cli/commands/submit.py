"""`oneshot submit`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Option

import oneshot
from oneshot.cli import options, streams
from oneshot.errors import OneshotError

# One seed, or an inclusive range. OGB prescribes the seeds 0 to 9.
_SEED_RANGE = re.compile(r"\s*(?P<first>[0-9])\s*(?:-\s*(?P<last>[0-9])\s*)?")


def prepare_submission(
    dataset: Annotated[str, Option(help="ogbl-wikikg2 or ogbl-biokg.")],
    output_directory: Annotated[
        Path | None, Option("--out", help="The submission directory. [default: under runs/]")
    ] = None,
    seeds: Annotated[str, Option(help="The seeds for this job, such as 0-4 or 3,7.")] = "0-9",
    model: options.Model = None,
    node_ratio: options.NodeRatio = None,
    max_nodes: options.MaxNodes = None,
    edge_ratio: options.EdgeRatio = None,
    minutes: options.Minutes = None,
    steps: options.Steps = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
    device: options.Device = "auto",
    data_directory: options.DataDirectory = None,
) -> None:
    """Run ten seeds, and fill in OGB's leaderboard form. Run it again to resume."""
    from oneshot.cli.progress import TerminalReporter
    from oneshot.report.leaderboard import format_submission_summary

    overrides = options.collect_setting_overrides(
        assignments,
        model=model,
        node_ratio=node_ratio,
        max_nodes=max_nodes,
        edge_ratio=edge_ratio,
        minutes=minutes,
        steps=steps,
    )
    with TerminalReporter() as reporter:
        submission = oneshot.submit(
            dataset,
            seeds=parse_seeds(seeds),
            out=output_directory,
            config=config,
            device=device,
            data_dir=data_directory,
            reporter=reporter,
            **overrides,
        )
    if submission.form:
        streams.print_message(f"Wrote submission.txt and submission.json in {submission.path}.")
        streams.print_result(
            streams.escape_control_characters(format_submission_summary(submission.form)), end=""
        )
    else:
        missing_seeds = ", ".join(map(str, submission.missing))
        streams.print_message(f"The form in {submission.path} waits for these seeds: {missing_seeds}.")


def parse_seeds(text: str) -> list[int]:
    """Parses the value of `--seeds`: comma-separated seeds and inclusive ranges, such as `0-4,7`."""
    seeds: list[int] = []
    for item in text.split(","):
        match = _SEED_RANGE.fullmatch(item)
        item_seeds = range(int(match["first"]), int(match["last"] or match["first"]) + 1) if match else ()
        if not item_seeds:
            raise OneshotError(f"--seeds takes seeds from 0 to 9, such as 0-4 or 3,7, got {text!r}.")
        seeds.extend(item_seeds)
    return seeds
