"""Measures the faithfulness of the top path of `explain`: python -m benchmarks.explanations RUN

For validation queries, it deletes from the graph either the top path to the top answer or a random path to
that answer, and scores the answer again. Paths are simple, and have at most as many hops as the model has
layers. The random path is drawn from three sets; the last two count only the answers that have such a path.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import networkx as nx
import numpy as np

import oneshot

MAX_PATHS_PER_LENGTH = 1000

Triple = tuple[int, int, int]


def compute_ablated_score(run: oneshot.Run, removed_triples: list[Triple], scored_triple: Triple) -> float:
    """Computes the score of the tail of `scored_triple` on the training graph without `removed_triples`."""
    train = run.graph.train
    removed_mask = np.any([(train == triple).all(axis=1) for triple in removed_triples], axis=0)
    ablated_graph = replace(run.graph, train=train[~removed_mask])
    ablated_run = oneshot.Run(run.path, ablated_graph, run.settings, run.model, run.calibration)
    vocabulary = run.graph.vocabulary
    head, relation, tail = scored_triple
    table = ablated_run.predict(
        head=vocabulary.entities[head],
        relation=vocabulary.relations[relation],
        k=run.graph.num_entities,
        graph="train",
    )
    return float(table["score"][table["tail"] == vocabulary.entities[tail]].item())


def find_paths(
    network: nx.MultiGraph, source: int, target: int, max_hops: int, rng: np.random.Generator
) -> list[list[Triple]]:
    """Finds up to `MAX_PATHS_PER_LENGTH` simple paths of each length, by randomized depth-first search.

    Args:
        network: The undirected graph, in which the key of each edge is its triple.
        source: The first node of each path.
        target: The last node of each path.
        max_hops: The maximum length of a path.
        rng: Random generator for the order in which neighbors are visited.

    Returns:
        The triples of each path.
    """
    distance_to_target = nx.single_source_shortest_path_length(network, target, max_hops)

    def extend_path(nodes: list[int], triples: list[Triple], remaining_hops: int) -> Iterator[list[Triple]]:
        node = nodes[-1]
        if node == target and remaining_hops == 0:
            yield triples
        if node == target or remaining_hops == 0:
            return
        for neighbor in rng.permutation(list(network[node])).tolist():
            if neighbor not in nodes and distance_to_target.get(neighbor, max_hops) < remaining_hops:
                for triple in network[node][neighbor]:
                    yield from extend_path([*nodes, neighbor], [*triples, triple], remaining_hops - 1)

    paths: list[list[Triple]] = []
    for num_hops in range(1, max_hops + 1):
        paths.extend(islice(extend_path([source], [], num_hops), MAX_PATHS_PER_LENGTH))
    return paths


def measure_score_drops(
    run: oneshot.Run, network: nx.MultiGraph, explanation: oneshot.Explanation, rng: np.random.Generator
) -> dict[str, tuple[float, float]]:
    """Measures the score drops of one explained answer, which must have a path.

    Returns:
        For each non-empty set of random paths, by description: the score drop without the top path, and the
        score drop without a random path of the set.
    """
    vocabulary = run.graph.vocabulary

    def encode_triple(head: str, relation: str, tail: str) -> Triple:
        return vocabulary.entity_id(head), vocabulary.relation_id(relation), vocabulary.entity_id(tail)

    scored_triple = encode_triple(explanation.head, explanation.relation, explanation.tail)
    top_path = [encode_triple(step.head, step.relation, step.tail) for step in explanation.paths[0].steps]
    source, _, target = scored_triple
    paths = find_paths(network, source, target, run.settings.layers, rng)
    path_sets = {
        "any path, including the top path": paths,
        "any other path": [path for path in paths if path != top_path],
        "a path that shares no edge with it": [path for path in paths if set(path).isdisjoint(top_path)],
    }
    top_path_drop = explanation.score - compute_ablated_score(run, top_path, scored_triple)
    score_drops = {}
    for description, path_set in path_sets.items():
        if path_set:
            random_path = path_set[rng.integers(len(path_set))]
            random_path_drop = explanation.score - compute_ablated_score(run, random_path, scored_triple)
            score_drops[description] = (top_path_drop, random_path_drop)
    return score_drops


def main() -> None:
    """Prints the mean score drops for each set of random paths."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--queries", type=int, default=200, help="The number of answers with a path to test.")
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    run = oneshot.load(args.run, device="cpu")
    vocabulary = run.graph.vocabulary
    network = nx.MultiGraph(
        (head, tail, (head, relation, tail), {}) for head, relation, tail in run.graph.train.tolist()
    )

    drops_by_path_set = defaultdict(list)
    num_with_path = 0
    num_without_path = 0
    for head, relation, _ in rng.permutation(run.graph.valid):
        (explanation,) = run.explain(
            head=vocabulary.entities[head], relation=vocabulary.relations[relation], k=1, graph="train"
        )
        if not explanation.paths:
            num_without_path += 1
            continue
        for description, drop_pair in measure_score_drops(run, network, explanation, rng).items():
            drops_by_path_set[description].append(drop_pair)
        num_with_path += 1
        if num_with_path == args.queries:
            break

    print(f"{num_with_path} answers have a path, and {num_without_path} have none. Mean score drop:")
    for description, drop_pairs in drops_by_path_set.items():
        top_path_drop, random_path_drop = np.mean(drop_pairs, axis=0)
        print(
            f"{len(drop_pairs)} answers: {top_path_drop:.2f} for the top path, "
            f"{random_path_drop:.2f} for {description}"
        )


if __name__ == "__main__":
    main()
