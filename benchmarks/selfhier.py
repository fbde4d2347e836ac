"""Trains and evaluates each row of the SelfHier and cold-start tables: python -m benchmarks.selfhier

Each run saves its metrics in the output directory and is not repeated, so the rows can be run in several
invocations or in parallel. All metrics are for tail prediction. Ablations are evaluated on the validation
split, and all other rows on the test split.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

import oneshot
from oneshot.data import KnowledgeGraph, load_dataset
from oneshot.data.queries import AnswerIndex
from oneshot.ops.connected_components import get_largest_component_mask
from oneshot.selfhier import SelfHier
from oneshot.selfhier.proposals import Proposals

MINUTES_BY_STATIC_DATASET = {"NELL23K": 6, "FB15K237-20": 12, "FB15k-237": 10, "NELL995-SQUIRE": 7}
# Maps each cold-start dataset to the static dataset that it was derived from.
COLD_START_SOURCES = {
    **{f"NELL23K-{percent}": "NELL23K" for percent in (40, 50, 60)},
    **{f"FB15K23720-{percent}": "FB15K237-20" for percent in (10, 20, 50)},
}
COLD_START_VARIANTS: dict[str, dict[str, Any]] = {
    "gnn": {"minutes": 1.5},
    "default": {"minutes": 1.5, "cut_off": 0.2, "cut_off_answers": False},
    "selfhier": {"model": "selfhier", "minutes": 3},
}
NUM_COLD_VALIDATION_TRIPLES = 1000
NUM_WARM_VALIDATION_TRIPLES = 2000
ABLATIONS: dict[str, dict[str, Any]] = {
    "whole": {},
    "whole, seed 1": {"seed": 1},
    "no sub-relations": {"sub_relations": 0},
    "no clusters": {"clusters": 0},
    "no self-verification": {"verification": 0},
    "none of the three": {"sub_relations": 0, "clusters": 0, "verification": 0},
    "no rules": {"rules": False},
    "smoothing and masking": {"smoothing": 0.75, "masking": 0.15},
    "table": {"entity_tokens": "table"},
    "larger": {"generator_layers": 2, "paths": 6},
}
# These need no training, so all are evaluated on the run "ablation whole".
DECODING_OVERRIDES: list[dict[str, Any]] = [
    *({"manners": strategy} for strategy in ("r", "e", "alternate")),
    {"self_consistency": False},
    {"length_norm": True},
    {"beam": 128},
]


class Experiment(NamedTuple):
    """The dataset of a run, and the settings that differ from the defaults."""

    dataset: str
    overrides: dict[str, Any]


def build_experiments() -> dict[str, Experiment]:
    """Returns all experiments by name. The name is also that of the run directory and of the result file."""
    experiments = {}
    for dataset, minutes in MINUTES_BY_STATIC_DATASET.items():
        experiments[f"static {dataset}"] = Experiment(dataset, {"model": "selfhier", "minutes": minutes})
    for variant, overrides in COLD_START_VARIANTS.items():
        for dataset in COLD_START_SOURCES:
            experiments[f"cold {variant} {dataset}"] = Experiment(dataset, overrides)
    for ablation, overrides in ABLATIONS.items():
        ablation_overrides = {"model": "selfhier", "steps": 800} | overrides
        experiments[f"ablation {ablation}"] = Experiment("NELL23K", ablation_overrides)
    return experiments


def remap_triples(triples: np.ndarray, source: KnowledgeGraph, target: KnowledgeGraph) -> np.ndarray:
    """Maps `triples` from the ids of `source` to those of `target`, and drops any with an unknown name."""
    entity_map = pd.Index(target.vocabulary.entities).get_indexer(pd.Index(source.vocabulary.entities))
    relation_map = pd.Index(target.vocabulary.relations).get_indexer(pd.Index(source.vocabulary.relations))
    head, relation, tail = triples.T
    remapped = np.column_stack([entity_map[head], relation_map[relation], entity_map[tail]])
    return remapped[(remapped >= 0).all(axis=1)]


def build_cold_validation_graph(graph: KnowledgeGraph, static_graph: KnowledgeGraph) -> KnowledgeGraph:
    """Returns `graph` with cold-start validation triples as its test split.

    These are the validation triples of `static_graph` that have exactly one endpoint outside the largest
    connected component of `graph`.
    """
    triples = remap_triples(static_graph.valid, static_graph, graph)
    in_largest_component = get_largest_component_mask(graph.train[:, ::2].T, graph.num_entities)
    is_crossing = in_largest_component[triples[:, 0]] != in_largest_component[triples[:, 2]]
    return replace(graph, test=triples[is_crossing])


def evaluate_cold_start_validation(run: oneshot.Run, data_directory: Path | None) -> dict[str, float]:
    """Evaluates a cold-start run on cold-start validation triples, and on its own validation split."""
    static_graph = load_dataset(COLD_START_SOURCES[run.graph.name], data_dir=data_directory)
    cold_graph = build_cold_validation_graph(run.graph, static_graph)
    cold_run = oneshot.Run(run.path, cold_graph, run.settings, run.model)
    cold_metrics = cold_run.evaluate(side="tail", limit=NUM_COLD_VALIDATION_TRIPLES)
    warm_metrics = run.evaluate("valid", side="tail", limit=NUM_WARM_VALIDATION_TRIPLES)
    return {
        "cold valid, gain": cold_metrics.mrr - cold_metrics.frequency_baseline_mrr,
        "valid": warm_metrics.mrr,
        "valid, frequency": warm_metrics.frequency_baseline_mrr,
    }


def evaluate_proposals(
    proposals: Proposals, graph: KnowledgeGraph, data_directory: Path | None
) -> dict[str, float]:
    """Counts the proposed triples, the accepted ones, and on FB15K237-20 those that FB15k-237 contains."""
    counts: dict[str, float] = {"proposed": len(proposals.triples), "used": proposals.num_accepted}
    if graph.name == "FB15K237-20":
        full_graph = load_dataset("FB15k-237", data_dir=data_directory)
        true_triples = AnswerIndex(np.vstack([full_graph.train, full_graph.valid, full_graph.test]))
        is_true = true_triples.contains(remap_triples(proposals.triples, graph, full_graph))
        counts["covered"] = int(is_true.sum())
    return counts


def evaluate_experiment(name: str, run: oneshot.Run, data_directory: Path | None) -> dict[str, float]:
    """Returns the contents of the result file of the experiment `name`."""
    is_cold_start = name.startswith("cold")
    split: Literal["valid", "test"] = "valid" if name.startswith("ablation") else "test"
    metrics = run.evaluate(split, side="tail", cold_start=is_cold_start)
    results = {
        "mrr": metrics.mrr,
        "hits@1": metrics.hits_at_1,
        "hits@10": metrics.hits_at_10,
        "frequency": metrics.frequency_baseline_mrr,
    }
    for group, group_metrics in metrics.cold_start.items():
        results[group] = group_metrics.mrr
        results[f"{group}, frequency"] = group_metrics.frequency_baseline_mrr
    if is_cold_start:
        results |= evaluate_cold_start_validation(run, data_directory)
    if isinstance(run.model, SelfHier):
        if not is_cold_start:
            gnn_run = oneshot.Run(run.path, run.graph, replace(run.settings, model="gnn"), run.model.gnn)
            results["its gnn"] = gnn_run.evaluate(split, side="tail").mrr
        if run.model.proposals is not None:
            results |= evaluate_proposals(run.model.proposals, run.graph, data_directory)
    if name == "ablation whole":
        for overrides in DECODING_OVERRIDES:
            variant_run = oneshot.Run(run.path, run.graph, run.settings.with_overrides(overrides), run.model)
            results[str(overrides)] = variant_run.evaluate(split, side="tail").mrr
    return results


def main() -> None:
    """Prints the results of each selected experiment, and first runs it if it has no result file."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/selfhier"))
    parser.add_argument("--only", nargs="*", default=[""], help='Row name prefixes, such as "cold gnn".')
    args = parser.parse_args()
    for name, experiment in build_experiments().items():
        if not name.startswith(tuple(args.only)):
            continue
        result_path = args.out / f"{name}.json"
        if not result_path.exists():
            run = oneshot.train(
                experiment.dataset,
                out=args.out / name,
                resume=True,
                device="cpu",
                data_dir=args.data_dir,
                **experiment.overrides,
            )
            result_path.write_text(json.dumps(evaluate_experiment(name, run, args.data_dir)))
        results = json.loads(result_path.read_text())
        print(f"{name}:", "; ".join(f"{key} {round(value, 3)}" for key, value in results.items()))


if __name__ == "__main__":
    main()
