"""The table of commands."""

from collections.abc import Callable
from typing import Annotated

import typer

import oneshot
from oneshot.cli.commands.datasets import print_datasets
from oneshot.cli.commands.evaluate import evaluate_run, measure_coverage
from oneshot.cli.commands.predict import explain_answers, list_proposed_triples, predict_answers
from oneshot.cli.commands.submit import prepare_submission
from oneshot.cli.commands.train import train_model
from oneshot.cli.commands.tune import tune_settings
from oneshot.cli.diagnostics import exit_on_error
from oneshot.cli.streams import print_result

# In the order in which `--help` lists them.
COMMANDS: dict[str, Callable[..., None]] = {
    "train": train_model,
    "evaluate": evaluate_run,
    "predict": predict_answers,
    "explain": explain_answers,
    "proposed": list_proposed_triples,
    "coverage": measure_coverage,
    "tune": tune_settings,
    "submit": prepare_submission,
    "datasets": print_datasets,
}
TRAINING_COMMANDS = ("train", "tune", "submit")


def build_app() -> typer.Typer:
    """Builds the Typer application with all `COMMANDS`."""
    app = typer.Typer(
        help="Knowledge-graph reasoning on one personalized-PageRank subgraph per query.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_declare_global_options)
    for name, function in COMMANDS.items():
        # Typer would otherwise handle Ctrl-C and a closed pipe itself, with other exit statuses.
        app.command(name)(exit_on_error(is_training=name in TRAINING_COMMANDS)(function))
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print_result(f"oneshot {oneshot.__version__}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Declares the options that precede a command. Their callbacks implement them."""
