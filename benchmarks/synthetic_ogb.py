"""Writes substitutes for OGB's datasets: python -m benchmarks.synthetic_ogb wikikg2|biokg --out DIRECTORY

`wikikg2` is synthetic, and as large as the real dataset. Writing it takes about 19 GB of memory and 10 GB of
disk space. With `--graph NAME` it is that real graph instead. In both, the held-out triples have a skewed mix
of relations, as those of a split by time do. `biokg` is Hetionet-partial in the file layout of biokg.
Afterwards, pass DIRECTORY as `--data-dir`.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from oneshot.data import KnowledgeGraph, Vocabulary, load_dataset
from tests.support.ogb_layout import write_biokg, write_wikikg2
from tests.support.synthetic_graph import (
    NUM_RELATIONS,
    SPLIT_SIZES,
    generate_wikidata_like_splits,
    split_with_relation_skew,
)


def build_numbered_graph(num_entities: int, num_relations: int, **splits: np.ndarray) -> KnowledgeGraph:
    """Builds a graph from id triples, with names in Wikidata's style: Q0, Q1, ... and P0, P1, ..."""
    entities = [f"Q{index}" for index in range(num_entities)]
    relations = [f"P{index}" for index in range(num_relations)]
    return KnowledgeGraph("synthetic", Vocabulary(entities, relations), **splits)


def generate_graph(scale: float) -> KnowledgeGraph:
    """Returns a synthetic graph at `scale` times the size of wikikg2."""
    num_entities, splits = generate_wikidata_like_splits(scale)
    return build_numbered_graph(num_entities, NUM_RELATIONS, **splits)


def resplit_graph(graph: KnowledgeGraph) -> KnowledgeGraph:
    """Pools the splits of `graph`, and holds out triples again with a skewed mix of relations."""
    triples = np.vstack([getattr(graph, split) for split in SPLIT_SIZES])
    return replace(graph, **split_with_relation_skew(triples, np.random.default_rng(0)))


def write_hetionet(directory: Path, graph: KnowledgeGraph) -> None:
    """Writes Hetionet, whose entity names are "type::name", in the file layout of biokg.

    As in biokg, a triple between entities of one type is stored in both directions, in the same split.
    """
    names = pd.Series(graph.vocabulary.entities).str.split("::", n=1, expand=True)
    names.columns = ["type", "name"]
    names["type"] = names["type"].str.lower().str.replace(" ", "")
    id_sorted_by_type = np.argsort(np.argsort(names["type"].to_numpy(), kind="stable"))
    entity_type, _ = names["type"].factorize()
    splits = {}
    seen_triples = set()
    for split in SPLIT_SIZES:
        triples = getattr(graph, split)
        has_one_type = entity_type[triples[:, 0]] == entity_type[triples[:, 2]]
        triples = np.vstack([triples, triples[has_one_type, ::-1]])
        triples[:, ::2] = id_sorted_by_type[triples[:, ::2]]
        new_triples = [row for row in dict.fromkeys(map(tuple, triples.tolist())) if row not in seen_triples]
        splits[split] = np.random.default_rng(0).permutation(np.array(new_triples))
        seen_triples.update(new_triples)
    entities_by_type = {type_name: group["name"].tolist() for type_name, group in names.groupby("type")}
    write_biokg(directory, entities_by_type, graph.vocabulary.relations, splits)


def main() -> None:
    """Writes one dataset to a new subdirectory of `--out`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", choices=["wikikg2", "biokg"])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--scale", type=float, default=1, help="the size relative to wikikg2")
    parser.add_argument("--graph", help="a real dataset to write as wikikg2, instead of the synthetic graph")
    parser.add_argument("--data-dir", type=Path, help="the directory that contains the real datasets")
    args = parser.parse_args()
    directory = args.out / f"ogbl_{args.dataset}"
    if directory.exists():
        parser.error(f"{directory} exists, and may contain the real dataset")
    if args.dataset == "biokg":
        write_hetionet(directory, load_dataset("Hetionet-partial", data_dir=args.data_dir))
    else:
        if args.graph is None:
            graph = generate_graph(args.scale)
        else:
            graph = resplit_graph(load_dataset(args.graph, data_dir=args.data_dir))
        splits = {split: getattr(graph, split) for split in SPLIT_SIZES}
        write_wikikg2(directory, graph.vocabulary.entities, graph.vocabulary.relations, splits)


if __name__ == "__main__":
    main()
