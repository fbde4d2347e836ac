"""Measures the calibration of predicted probabilities: python -m benchmarks.calibration RUN...

It bins the top ten answers to test queries by probability, and compares each bin's mean probability with its
precision: the fraction of its answers that are test triples. ECE is the expected calibration error.
"""

import argparse

import numpy as np
import pandas as pd

import oneshot
from benchmarks.common import print_header, print_row
from oneshot.inference.calibration import Calibration

BIN_EDGES = [0, 0.01, 0.1, 0.3, 0.6, 0.9, 1]
MIN_BIN_COUNT = 30  # The precision of a smaller bin is too noisy to print.


def compute_bins(run: oneshot.Run, limit: int, sample_by_triple: bool = False) -> pd.DataFrame:
    """Bins the top answers to a random sample of test queries by their probability.

    Args:
        run: The run that predicts.
        limit: The size of the sample.
        sample_by_triple: Sample a query in proportion to its number of test triples, instead of uniformly.

    Returns:
        One row for each bin, with the columns probability (the mean), precision and count.
    """
    entities = run.graph.vocabulary.entities
    relations = run.graph.vocabulary.relations
    test_triples = [
        (entities[head], relations[relation], entities[tail]) for head, relation, tail in run.graph.test
    ]
    queries = [(head, relation, "?") for head, relation, _ in test_triples]
    queries += [("?", relation, tail) for _, relation, tail in test_triples]
    if not sample_by_triple:
        queries = sorted(set(queries))
    sampled_indices = np.random.default_rng(0).permutation(len(queries))[:limit]
    sampled_queries = sorted({queries[index] for index in sampled_indices})

    table = run.predict(queries=sampled_queries, graph="train")
    table["is_correct"] = pd.MultiIndex.from_frame(table[["head", "relation", "tail"]]).isin(test_triples)
    groups = table.groupby(pd.cut(table["probability"], BIN_EDGES, include_lowest=True), observed=False)
    return groups.agg(
        probability=("probability", "mean"), precision=("is_correct", "mean"), count=("is_correct", "size")
    )


def compute_calibration_error(bins: pd.DataFrame) -> float:
    """Computes the expected calibration error from the result of `compute_bins`."""
    absolute_errors = (bins["probability"] - bins["precision"]).abs()
    return (absolute_errors * bins["count"]).sum() / bins["count"].sum()


def main() -> None:
    """Prints a row for each run: probability / precision for each bin, and three calibration errors."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--limit", type=int, default=3000, help="The number of sampled test queries.")
    args = parser.parse_args()
    bin_names = [f"to {upper_edge:g}" for upper_edge in BIN_EDGES[1:]]
    print_header("Run", *bin_names, "ECE", "Softmax ECE", "ECE, sampled by triple")
    for path in args.runs:
        run = oneshot.load(path, device="cpu")
        softmax_run = oneshot.Run(run.path, run.graph, run.settings, run.model, Calibration())
        calibrated_bins = compute_bins(run, args.limit)
        softmax_bins = compute_bins(softmax_run, args.limit)
        by_triple_bins = compute_bins(run, args.limit, sample_by_triple=True)
        cells = [
            f"{probability:.3f} / {precision:.3f}" if count >= MIN_BIN_COUNT else ""
            for probability, precision, count in calibrated_bins.to_numpy()
        ]
        for bins in (calibrated_bins, softmax_bins, by_triple_bins):
            cells.append(f"{compute_calibration_error(bins):.3f}")
        print_row(f"{run.graph.name}, {run.settings.model}", *cells)


if __name__ == "__main__":
    main()
