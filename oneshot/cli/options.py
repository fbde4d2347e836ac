"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

# Runs and devices.
RunPath = Annotated[Path, Argument(metavar="RUN", help="A run directory created by `oneshot train`.")]
Device = Annotated[str, Option(help="auto (a CUDA GPU if there is one), cpu, cuda, cuda:1, mps, ...")]

# Input data.
Dataset = Annotated[str, Option(help="A registered dataset name, demo, a directory, or one file of triples.")]
DataDirectory = Annotated[
    Path | None,
    Option("--data-dir", help="The directory of named datasets. [default: $ONESHOT_DATA, else the cache]"),
]
Columns = Annotated[
    str | None,
    Option(
        help="The columns by title, as in head=TITLE,relation=TITLE,tail=TITLE, "
        "or in order, as in head,tail,_,relation."
    ),
]
Header = Annotated[bool | None, Option(help="Whether the file has a header row.")]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="The encoding of text files, such as cp1252. [default: utf-8]")
]
Where = Annotated[
    list[str] | None,
    Option(metavar="TITLE=VALUE", help="Read only the rows with this value; != negates. May be repeated."),
]
Labels = Annotated[Path | None, Option(help="A file of entities or relations, and their labels.")]
Split = Annotated[str, Option(help="test or valid.")]
Limit = Annotated[
    int | None, Option(help="Use only N triples: the first, or on OGB datasets a fixed random sample.")
]

# Settings.
Model = Annotated[
    str | None,
    Option(help="gnn (the default); paper, the published predictor; or selfhier, the path generator."),
]
NodeRatio = Annotated[float | None, Option("--rv", help="The fraction of all entities in a subgraph.")]
MaxNodes = Annotated[int | None, Option(help="The number of entities in a subgraph.")]
EdgeRatio = Annotated[float | None, Option("--re", help="The maximum fraction of all edges in a subgraph.")]
Minutes = Annotated[float | None, Option(help="A run's budget in wall-clock time, excluding loading.")]
Steps = Annotated[int | None, Option(help="A run's budget in steps, which is reproducible.")]
Config = Annotated[Path | None, Option(help="A YAML file of settings.")]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a setting. May be repeated.")
]

# Prediction.
Head = Annotated[str | None, Option(help="A name or label. Without --tail, the query is for its tails.")]
Tail = Annotated[str | None, Option(help="A name or label. Without --head, the query is for its heads.")]
Candidates = Annotated[Path | None, Option(help="A file of the only entities that may be listed.")]
ExtraTriples = Annotated[
    Path | None, Option("--facts", help="A file of extra triples to reason over. They may name new entities.")
]
GraphMode = Annotated[
    str | None,
    Option(
        "--graph",
        help="train, or all to use every held-out split too. [default: train and the generated splits]",
    ),
]

# Output.
AsJson = Annotated[bool, Option("--json", help="Print JSON instead of a table.")]
TablePath = Annotated[
    Path | None, Option("--out", help="Save the table as a .xlsx, .csv, .tsv, .json or .parquet file.")
]


def collect_setting_overrides(assignments: list[str] | None, **flag_values: Any) -> dict[str, Any]:
    """Merges the settings given with `--set` and with their own flags. The flags take precedence.

    Args:
        assignments: The `KEY=VALUE` arguments of `--set`.
        flag_values: The value of each flag by setting name, or None if the flag was not given.
    """
    from oneshot.engine.config_loader import parse_assignments

    flag_overrides = {name: value for name, value in flag_values.items() if value is not None}
    return parse_assignments(assignments or []) | flag_overrides
