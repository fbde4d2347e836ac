"""The submission summary: the fields of OGB's leaderboard form."""

from typing import Any

import numpy as np

# By the value of `match_validation`.
VALIDATION_USE = {
    False: "Only the tuned hyper-parameters above were chosen on the validation split.",
    True: "oneshot 0.1.0 began this submission, and all seeds have match_validation=true. Besides the tuned "
    "hyper-parameters above, validation statistics chose for each relation whether parallel edges are "
    "masked, and which training triples are subsampled. The validation MRR chose which proposed triples are "
    "accepted, if the model proposes any.",
}


def build_submission_summary(
    dataset: str,
    command: str,
    seed_records: list[dict[str, Any]],
    *,
    num_parameters: int,
) -> dict[str, Any]:
    """Aggregates the results of all seeds.

    Args:
        dataset: The name of the OGB dataset.
        command: The command that reproduces the submission.
        seed_records: The contents of each `seed-N.json`. All have the same settings, except for the seed.
        num_parameters: The number of trained parameters, summed over all training stages.

    Returns:
        The contents of `submission.json`.
    """
    settings = dict(seed_records[0]["settings"])
    settings.setdefault("match_validation", True)  # The records of oneshot 0.1.0 lack it.
    searched_values = settings.pop("tried")
    settings.pop("seed", None)
    return {
        "dataset": dataset,
        "method": f"oneshot ({settings['model']})",
        "test_mrr": _summarize_metric(seed_records, "test_mrr"),
        "valid_mrr": _summarize_metric(seed_records, "valid_mrr"),
        "ogb_version": _join_distinct_values(seed_records, "ogb_version"),
        "hardware": _join_distinct_values(seed_records, "hardware"),
        "parameters": num_parameters,
        "external_data": False,
        "official": False,  # OGB reserves this for an implementation by the authors of the method.
        "tuned": _list_tuned_values(settings, searched_values),
        "validation_use": VALIDATION_USE[settings["match_validation"]],
        "command": command,
        "settings": settings,
    }


def format_submission_summary(summary: dict[str, Any]) -> str:
    """Formats the result of `build_submission_summary` with one line per field of OGB's form."""
    tuned_ranges = ", ".join(f"{name}: [{', '.join(values)}]" for name, values in summary["tuned"].items())
    fields = {
        "Dataset": summary["dataset"],
        "Method": summary["method"],
        "External data": "Yes" if summary["external_data"] else "No",
        "Officiality": "Official" if summary["official"] else "Unofficial",
        "OGB version": summary["ogb_version"],
        "Test MRR": "{mean:.4f}, {std:.4f}".format(**summary["test_mrr"]),
        "Validation MRR": "{mean:.4f}, {std:.4f}".format(**summary["valid_mrr"]),
        "Parameters": summary["parameters"],
        "Hardware": summary["hardware"],
        "Tuned hyper-parameters": tuned_ranges,
        "Use of validation data": summary["validation_use"],
        "Command": summary["command"],
    }
    return "".join(f"{name}: {value}\n" for name, value in fields.items())


def _summarize_metric(seed_records: list[dict[str, Any]], key: str) -> dict[str, Any]:
    values = [record[key] for record in seed_records]
    return {"mean": float(np.mean(values)), "std": float(np.std(values, ddof=1)), "seeds": values}


def _join_distinct_values(seed_records: list[dict[str, Any]], key: str) -> str:
    return "; ".join(dict.fromkeys(record[key] for record in seed_records))


def _list_tuned_values(
    settings: dict[str, Any], searched_values: dict[str, list[Any]]
) -> dict[str, list[str]]:
    """Lists the values of everything that validation chose, with an asterisk on the selected ones."""
    tuned = {
        name: _format_searched_values(values, settings[name]) for name, values in searched_values.items()
    }
    if settings["relation_ratios"]:
        tuned["relation_ratios"] = ["node and edge ratio per relation and side*"]
    if settings["early_stop"]:
        tuned["epochs"] = ["early-stop*"]  # The notation of OGB's example.
    tuned["checkpoint"] = ["selected by validation MRR*"]
    return tuned


def _format_searched_values(values: list[Any], selected_value: Any) -> list[str]:
    """Sorts the values, with None first, and marks the selected one with an asterisk, as OGB requires."""
    sorted_values = sorted({*values, selected_value}, key=lambda value: (value is not None, value))
    return [f"{value}*" if value == selected_value else f"{value}" for value in sorted_values]
