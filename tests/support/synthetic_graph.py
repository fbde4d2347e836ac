"""A synthetic knowledge graph with the size and the skewed degrees of ogbl-wikikg2."""

import math

import numpy as np
import pandas as pd

NUM_ENTITIES = 2_500_604
NUM_RELATIONS = 535
SPLIT_SIZES = {"train": 16_109_182, "valid": 429_456, "test": 598_543}
NUM_TYPES = 30
NUM_RULE_RELATIONS = 135
NUM_BASE_RELATIONS = NUM_RELATIONS - NUM_RULE_RELATIONS
COMMUNITY_SIZE = 200
RULE_CONFIDENCE = 0.8
RELATION_SKEW_SIGMA = 1.5  # One relation in six is held out over 20 times as often as another one in six.


def generate_wikidata_like_splits(scale: float) -> tuple[int, dict[str, np.ndarray]]:
    """Generates a graph like Wikidata, deterministically.

    Relation 0 links each entity to its type; the largest type is a hub of 29% of all entities. The other base
    relations link two types, with heavy-tailed endpoints, and half of their tails are in the head's
    community. The last 135 relations follow rules: each is mostly the inverse of one relation, or the
    composition of two.

    Args:
        scale: The size as a multiple of that of ogbl-wikikg2.

    Returns:
        The number of entities, and the triples of each split.
    """
    rng = np.random.default_rng(0)
    num_entities = round(scale * NUM_ENTITIES)
    num_triples = sum(round(scale * size) for size in SPLIT_SIZES.values())
    num_communities = max(num_entities // COMMUNITY_SIZE, 1)

    type_weight = np.arange(1, NUM_TYPES + 1) ** -1.1
    type_ptr = np.append(0, type_weight.cumsum() / type_weight.sum() * num_entities).round().astype(int)
    entity_type = type_ptr.searchsorted(np.arange(num_entities), "right") - 1
    type_probability = type_weight**0.5 / (type_weight**0.5).sum()
    relation_types = rng.choice(NUM_TYPES, (NUM_RELATIONS, 2), p=type_probability)

    # The (head, tail) pairs of each relation. The last entities represent the types.
    pairs = [np.column_stack([np.arange(num_entities), num_entities - 1 - entity_type])]
    relation_weight = 1 / (np.arange(1, NUM_BASE_RELATIONS) + 3)
    for relation, fraction in enumerate(relation_weight / relation_weight.sum(), start=1):
        types = relation_types[relation]
        num_heads, num_tails = np.diff(type_ptr)[types]
        num_pairs = int(0.85 * num_triples * fraction) + 20
        pairs.append(type_ptr[types] + _sample_pairs(rng, num_heads, num_tails, num_pairs, num_communities))
    for rule in range(NUM_RULE_RELATIONS):
        pairs.append(_apply_random_rule(rng, pairs, relation_types, num_entities, compose=rule % 3 != 0))

    triples = np.vstack(
        [np.insert(endpoints, 1, relation, axis=1) for relation, endpoints in enumerate(pairs)]
    )
    shape = num_entities, NUM_RELATIONS, num_entities
    keys = rng.permutation(pd.unique(np.ravel_multi_index(triples.T, shape)))
    triples = np.column_stack(np.unravel_index(keys[:num_triples], shape))
    # Shuffled ids carry no information, and give no memory locality.
    triples[:, ::2] = rng.permutation(num_entities)[triples[:, ::2]]
    return num_entities, split_with_relation_skew(triples, rng)


def split_with_relation_skew(triples: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Holds out wikikg2's fractions of `triples`, with a mix of relations unlike that of the training split.

    A split by time has such a skew. Each relation gets a log-normal weight, and held-out triples are drawn
    without replacement in proportion to it. Validation and test share the weights.

    Args:
        triples: Distinct triples, shape [num_triples, 3].
        rng: Draws the weights and the triples.
    """
    total_size = sum(SPLIT_SIZES.values())
    num_valid = round(len(triples) * SPLIT_SIZES["valid"] / total_size)
    num_test = round(len(triples) * SPLIT_SIZES["test"] / total_size)
    relation_weight = rng.lognormal(sigma=RELATION_SKEW_SIGMA, size=triples[:, 1].max() + 1)
    arrival_time = rng.exponential(size=len(triples)) / relation_weight[triples[:, 1]]
    held_out, train = np.split(np.argpartition(arrival_time, num_valid + num_test), [num_valid + num_test])
    valid, test = np.split(rng.permutation(held_out), [num_valid])
    return {"train": triples[np.sort(train)], "valid": triples[valid], "test": triples[test]}


def _sample_zipf_ranks(rng: np.random.Generator, num_ranks: int, size: int, skew: float) -> np.ndarray:
    """Samples ranks below `num_ranks`, with probabilities that decrease as `rank ** -skew`."""
    exponent = 1 - skew
    return ((1 + rng.random(size) * ((num_ranks + 1) ** exponent - 1)) ** (1 / exponent)).astype(int) - 1


def _sample_pairs(
    rng: np.random.Generator, num_heads: int, num_tails: int, num_pairs: int, num_communities: int
) -> np.ndarray:
    """Samples the (head, tail) pairs of a base relation, as indices within their types."""
    head = _sample_zipf_ranks(rng, num_heads, num_pairs, 0.3)
    popularity_rank = _sample_zipf_ranks(rng, num_tails, num_pairs, rng.uniform(0.6, 1.5))
    popular_tail = (popularity_rank + rng.integers(50)) % num_tails
    community_rank = _sample_zipf_ranks(rng, math.ceil(num_tails / num_communities), num_pairs, 0.9)
    community_tail = (head % num_communities + num_communities * community_rank) % num_tails
    tail = np.where(rng.random(num_pairs) < 0.5, popular_tail, community_tail)
    return np.column_stack([head, tail])


def _apply_random_rule(
    rng: np.random.Generator,
    pairs: list[np.ndarray],
    relation_types: np.ndarray,
    num_entities: int,
    compose: bool,
) -> np.ndarray:
    """Returns most pairs of a random base relation, inverted or, if possible and requested, composed."""
    first_relation = rng.integers(1, NUM_BASE_RELATIONS)
    head, tail = pairs[first_relation].T
    is_composable = relation_types[1:NUM_BASE_RELATIONS, 0] == relation_types[first_relation, 1]
    if compose and is_composable.any():
        second_head, second_tail = pairs[1 + is_composable.argmax()].T
        successor = np.full(num_entities, -1)
        successor[second_head] = second_tail
        implied = np.column_stack([head, successor[tail]])
    else:
        implied = np.column_stack([tail, head])
    return implied[(implied[:, 1] >= 0) & (rng.random(len(implied)) < RULE_CONFIDENCE)]
