"""Trains and tests each row of the accuracy table through the command line: python -m benchmarks.accuracy

Each run saves its metrics in the output directory and is not repeated, so the rows can be run in several
invocations or in parallel. The table and the plot of test MRR against minutes include all saved runs.
"""

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

# KnowFormer (Liu et al., 2024).
BEST_PUBLISHED_MRR = {"WN18RR": 0.579, "NELL-995": 0.566, "FB15k-237": 0.430}
METRIC_NAMES = ["mrr", "hits@1", "hits@10", "coverage", "frequency_baseline_mrr"]
MINUTE_TICKS = [1, 5, 10, 45]


@dataclass(frozen=True)
class Experiment:
    """One row of the table.

    Attributes:
        dataset: The name of the dataset.
        minutes: The training budget.
        num_seeds: The number of runs, with seeds from 0.
        is_plain: Pass the dataset as a directory path, so that no tuned settings apply.
        train_arguments: Extra arguments of `oneshot train`.
        evaluate_arguments: Extra arguments of `oneshot evaluate`.
    """

    dataset: str
    minutes: float
    num_seeds: int = 1
    is_plain: bool = False
    train_arguments: tuple[str, ...] = ()
    evaluate_arguments: tuple[str, ...] = ()

    def format_run_name(self, seed: int) -> str:
        """Returns the name of the run directory, and the stem of the result file."""
        suffix = "-plain" if self.is_plain else ""
        return f"{self.dataset}-{self.minutes:g}{suffix}-seed{seed}"


EXPERIMENTS = [
    *(Experiment(dataset, 1) for dataset in BEST_PUBLISHED_MRR),
    *(Experiment(dataset, 10, is_plain=True) for dataset in BEST_PUBLISHED_MRR),
    Experiment("WN18RR", 5, num_seeds=3),
    Experiment("WN18RR", 45, train_arguments=("--config", "wn18rr-long-gnn.yaml")),
    Experiment("NELL-995", 5),
    Experiment("FB15k-237", 45, train_arguments=("--config", "fb15k-237-long-gnn.yaml")),
    Experiment("NELL23K", 3, num_seeds=3, evaluate_arguments=("--side", "tail")),
    Experiment("fb237_v1", 2, num_seeds=3, evaluate_arguments=("--dataset", "fb237_v1_ind")),
    Experiment("WN18RR_v1", 2, num_seeds=3, evaluate_arguments=("--dataset", "WN18RR_v1_ind")),
    Experiment("YAGO3-10-partial", 5, is_plain=True, evaluate_arguments=("--limit", "500")),
]


def run_experiment(
    experiment: Experiment, seed: int, data_directory: Path, run_path: Path
) -> dict[str, float]:
    """Trains a new run in `run_path`, and returns its test metrics."""

    def run_command(*arguments: object) -> bytes:
        command = [sys.executable, "-m", "oneshot", *map(str, arguments)]
        return subprocess.check_output([*command, "--data-dir", data_directory, "--device", "cpu"])

    dataset = data_directory / experiment.dataset if experiment.is_plain else experiment.dataset
    arguments = ["--dataset", dataset, "--minutes", experiment.minutes, "--seed", seed, "--out", run_path]
    run_command("train", *arguments, *experiment.train_arguments)
    return json.loads(run_command("evaluate", run_path, "--json", *experiment.evaluate_arguments))


def collect_results(data_directory: Path, output_directory: Path, prefixes: tuple[str, ...]) -> pd.DataFrame:
    """Runs the missing runs whose names start with one of `prefixes`, and returns a row per saved run."""
    records = []
    for experiment in EXPERIMENTS:
        key = {"graph": experiment.dataset, "minutes": experiment.minutes, "plain": experiment.is_plain}
        for seed in range(experiment.num_seeds):
            run_name = experiment.format_run_name(seed)
            result_path = output_directory / f"{run_name}.json"
            if not result_path.exists() and result_path.name.startswith(prefixes):
                metrics = run_experiment(experiment, seed, data_directory, output_directory / run_name)
                result_path.write_text(json.dumps(metrics))
            if result_path.exists():
                records.append(key | json.loads(result_path.read_text()))
    return pd.DataFrame(records)


def plot_results(results: pd.DataFrame, path: Path) -> None:
    """Plots test MRR against training minutes, with one panel for each dataset in `BEST_PUBLISHED_MRR`."""
    figure = Figure(figsize=(9, 3), layout="constrained")
    panels = figure.subplots(1, len(BEST_PUBLISHED_MRR))
    for axes, (dataset, published_mrr) in zip(panels, BEST_PUBLISHED_MRR.items(), strict=True):
        dataset_results = results[results["graph"] == dataset]
        tuned_mrr = dataset_results[~dataset_results["plain"]].groupby("minutes")["mrr"].mean()
        plain_mrr = dataset_results[dataset_results["plain"]].groupby("minutes")["mrr"].mean()
        axes.axhline(published_mrr, color="gray", linestyle="--", label="KnowFormer, on four GPUs")
        axes.plot(tuned_mrr, "o-", label="by name")
        axes.plot(plain_mrr, "s", label="as a plain directory")
        axes.set(title=dataset, xlabel="Minutes of training", xscale="log", xlim=(0.8, 60))
        axes.set_xticks(MINUTE_TICKS, [str(minutes) for minutes in MINUTE_TICKS])
    panels[0].set_ylabel("Test MRR")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    """Prints the mean metrics of each experiment and the range of its MRR, and saves the plot."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True, help="Contains a directory for each dataset.")
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    parser.add_argument("--only", nargs="*", default=[""], help="Run name prefixes, such as WN18RR-5-seed0.")
    args = parser.parse_args()
    results = collect_results(args.data_dir, args.out, tuple(args.only))
    if results.empty:
        parser.error(f"no run name starts with a prefix in --only, got {args.only}")
    groups = results.groupby(["graph", "minutes", "plain"])
    table = groups[METRIC_NAMES].mean().join(groups["mrr"].agg(["min", "max", "count"]))
    print(table.round(4).to_string())
    plot_results(results, args.out / "accuracy.png")


if __name__ == "__main__":
    main()
