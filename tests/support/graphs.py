"""Small random graphs and datasets."""

import numpy as np
import torch
from hypothesis import strategies as st

from oneshot.ops.hop_layout import build_hop_layout
from oneshot.sampler import PPRSampler
from tests.support.ogb_layout import write_biokg, write_wikikg2

NUM_RELATIONS = 3  # In the graphs of `random_graphs`, and assumed by `build_layout`.
NUM_HELD_OUT_TRIPLES = 30  # In each held-out split of the small OGB datasets.


def generate_random_triples(seed, num_entities, num_relations, num_triples):
    """Returns uniformly random triples, which may repeat, shape [num_triples, 3]."""
    upper_bounds = [num_entities, num_relations, num_entities]
    return np.random.default_rng(seed).integers(upper_bounds, size=(num_triples, 3))


@st.composite
def random_graphs(draw):
    """A Hypothesis strategy of (triples, num_entities), with self-loops, duplicates and isolated entities."""
    num_entities = draw(st.integers(1, 60))
    seed = draw(st.integers(0, 999))
    num_triples = draw(st.integers(0, 150))
    return generate_random_triples(seed, num_entities, NUM_RELATIONS, num_triples), num_entities


def build_layout(triples, num_entities, seeds, num_layers, **sampler_options):
    """Samples a subgraph around each seed, by default with all reachable nodes, and returns their layout."""
    sampler_options = {"node_ratio": 1.0} | sampler_options
    sampler = PPRSampler(triples[:, ::2].T, num_nodes=num_entities, **sampler_options)
    edge_type = torch.from_numpy(triples[:, 1]).int().to(sampler.device)
    return build_hop_layout(sampler.subgraphs(seeds), edge_type, NUM_RELATIONS, num_layers)


def write_dataset(directory, **splits):
    """Writes each split to NAME.txt, with entities named e0, e1, ... and relations r0, r1, ..."""
    directory.mkdir(exist_ok=True)
    for split, triples in splits.items():
        lines = [f"e{head}\tr{relation}\te{tail}\n" for head, relation, tail in triples]
        (directory / f"{split}.txt").write_text("".join(lines))
    return directory


def get_named_train_triples(graph):
    """Returns the set of training triples as (head, relation, tail) names."""
    entities = graph.vocabulary.entities
    relations = graph.vocabulary.relations
    return {(entities[head], relations[relation], entities[tail]) for head, relation, tail in graph.train}


def write_planted_rule_dataset(directory):
    """Writes a dataset in which r2 is the composition of r0 and r1, and r3 is noise.

    Returns:
        The directory, and all 300 triples of r2. Rows 0-9 are the test split, rows 10-19 the validation
        split, and rows 20-99 are in the training split.
    """
    rng = np.random.default_rng(0)
    heads = np.arange(300)
    middle_of_head = rng.integers(300, 400, 300)
    tail_of_middle = rng.permutation(100) + 400
    first_hops = np.column_stack([heads, np.full(300, 0), middle_of_head])
    second_hops = np.column_stack([np.arange(300, 400), np.full(100, 1), tail_of_middle])
    rule_triples = np.column_stack([heads, np.full(300, 2), tail_of_middle[middle_of_head - 300]])
    noise = generate_random_triples(0, 500, 1, 500) + np.array([0, 3, 0])
    train = np.vstack([first_hops, second_hops, noise, rule_triples[20:100]])
    write_dataset(directory, train=train, valid=rule_triples[10:20], test=rule_triples[:10])
    return directory, rule_triples


def write_small_wikikg2(root, **options):
    """Writes root/ogbl_wikikg2 with 400 entities and 3 relations, and returns its splits."""
    triples = np.unique(generate_random_triples(0, 400, 3, 1200), axis=0)
    triples[::4, 1:] = [0, 7]  # Entity 7 is a hub, so the query (?, 0, 7) has many answers.
    splits = _split_triples(np.random.default_rng(0).permutation(np.unique(triples, axis=0)))
    entities = [f"Q{index}" for index in range(400)]
    write_wikikg2(root / "ogbl_wikikg2", entities, ["P5", "P31", "P7"], splits, **options)
    return splits


def write_small_biokg(root, **options):
    """Writes root/ogbl_biokg with 30 diseases, 50 drugs and 70 proteins, and returns splits of global ids.

    Drugs treat diseases, bind proteins and interact with drugs. Interactions are stored in both directions.
    """
    rng = np.random.default_rng(0)
    id_ranges = {"disease": (0, 30), "drug": (30, 80), "protein": (80, 150)}
    tail_types = {"treats": "disease", "binds": "protein", "interacts": "drug"}
    interacts = list(tail_types).index("interacts")

    triples_by_relation = []
    for relation, tail_type in enumerate(tail_types.values()):
        heads = rng.integers(*id_ranges["drug"], 200)
        tails = rng.integers(*id_ranges[tail_type], 200)
        triples_by_relation.append(np.column_stack([heads, np.full(200, relation), tails]))
    triples = np.vstack(triples_by_relation)

    # Each interaction is split in one direction only, so that its reverse ends up in the same split.
    is_canonical = (triples[:, 1] != interacts) | (triples[:, 0] < triples[:, 2])
    triples = rng.permutation(np.unique(triples[is_canonical], axis=0))
    splits = {}
    for split, split_triples in _split_triples(triples).items():
        reversed_interactions = split_triples[split_triples[:, 1] == interacts, ::-1]
        splits[split] = np.vstack([split_triples, reversed_interactions])

    type_sizes = {"protein": 70, "disease": 30, "drug": 50}
    entities = {name: [f"{index:03}" for index in range(size)] for name, size in type_sizes.items()}
    write_biokg(root / "ogbl_biokg", entities, list(tail_types), splits, **options)
    return splits


def _split_triples(triples):
    train, valid, test = np.split(triples, [-2 * NUM_HELD_OUT_TRIPLES, -NUM_HELD_OUT_TRIPLES])
    return {"train": train, "valid": valid, "test": test}
