"""Similarity features: nearest-neighbor and rule statistics of each candidate.

An *attribute* is a relation with its other endpoint, such as (born in, Calderia). Its weight is its squared
inverse document frequency (IDF) among the entities that have any attribute. The *similarity* of two entities
is the IDF-weighted cosine of their attribute vectors. For a query (u, q, ?), a *neighbor* (as in k-NN) is any
other entity that has an answer to q. A *rule* says that an attribute implies an answer, and its confidence
is the fraction of cases in which it does.

A candidate t gets eight features, each `log(1 + scale * statistic)`, for these statistics:

    0     the summed confidence of the rules "a neighbor with this attribute of u has the answer t"
    1     the largest similarity of u to a neighbor that has the answer t
    2, 3  the fraction of neighbors that have the answer t, weighted by similarity to u, and by its cube
    4, 5  the largest confidence and the summed squared confidence of the rules "an answer to q with this
          attribute of t is an answer of u"
    6     the mean similarity of t to the known answers of (u, q)
    7     the largest confidence of the rules "any entity with this attribute of t is an answer of u"

A query takes two stages. The first finds *contributions*, each of which adds to the statistics of all members
of one attribute. The second delivers them to the candidates.

A `budget` bounds the cost of both, whatever the degrees in the graph. The first stage samples the lists that
are too long, by taking prefixes in the random order of `AttributeIndex`. The second walks the members of a
small attribute, but finds those of a hub attribute from the candidates' side. No sample depends on the other
queries or candidates, and the features are exact if no list exceeds its limit.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from oneshot.ops.attribute_index import (
    SQUARED_NORM_EPS,
    AttributeIndex,
    HubAttributes,
    build_hub_attributes,
    find_attribute,
    get_attributes,
    get_members,
    select_anchors,
)
from oneshot.ops.hash_table import allocate_table, insert_key
from oneshot.ops.jit import cpu_kernel, cpu_leaf_kernel
from oneshot.ops.prefetch import PREFETCH_DISTANCE, prefetch_element
from oneshot.ops.simd import (
    full_like_row,
    load_row,
    log_lanes,
    make_vector,
    select_lanes,
    store_row,
    view_rows,
)

# A statistic well below the inverse of its scale gives a feature near zero.
FEATURE_SCALES = (50, 50, 200, 200, 50, 200, 200, 50)
NUM_SIMILARITY_FEATURES = len(FEATURE_SCALES)
MAXIMUM_FEATURES = (1, 4, 7)  # These statistics are maxima over the contributions, and the others are sums.
# Added to the denominator of each confidence, so that a rule with few cases has a low confidence.
CONFIDENCE_PSEUDOCOUNT = 3
SIMILARITY_SUM_EPS = 1e-12  # Keeps the denominator positive for a query without neighbors.
MIN_BUDGET = 128
MIN_LIST_SAMPLE = 64  # A stage drops whole lists before it makes their samples smaller than this.
MAX_SMALL_ATTRIBUTE_SIZE = 16  # An attribute with more members is a hub attribute.
VISITS_PER_HUB_ATTRIBUTE = 8  # The budget divided by this limits the hub attributes of one candidate.
_UNLIMITED_BUDGET = 2**40


class SimilarityIndex(NamedTuple):
    """All that the features need to know about a graph with `num_relations` relations.

    Attributes:
        max_visits: The limit on the members of the source entity's attributes, in total. The same limit
            applies to the attributes of the known answers, and to the members that give their denominators.
    """

    attributes: AttributeIndex
    hubs: HubAttributes
    max_visits: int
    num_relations: int


class _Candidates(NamedTuple):
    """The candidates of a batch, as rows of a query's features.

    Attributes:
        entity_row: One plus the row of each entity, or zero if it is not a candidate, shape [N].
        hub_ptr: The offsets of each hub attribute in `hub_rows`, shape [num_hubs + 1].
        hub_rows: The candidates that have sampled each hub attribute.
    """

    entity_row: np.ndarray
    hub_ptr: np.ndarray
    hub_rows: np.ndarray


def get_max_visits(budget: int) -> int:
    """Returns `SimilarityIndex.max_visits` for a `budget` of at least `MIN_BUDGET`, or 0 for no limit."""
    return budget or _UNLIMITED_BUDGET


def build_candidate_hubs(attributes: AttributeIndex, max_visits: int) -> HubAttributes:
    """Returns `SimilarityIndex.hubs`."""
    return build_hub_attributes(attributes, MAX_SMALL_ATTRIBUTE_SIZE, max_visits // VISITS_PER_HUB_ATTRIBUTE)


def compute_similarity_features_reference(
    queries: np.ndarray, num_entities: int, entity: int, relation: int
) -> np.ndarray:
    """Computes the exact features with dense matrices, for one query and all entities.

    Args:
        queries: The rows that `build_attribute_index` takes.
        num_entities: The number of entities N.
        entity: The entity u of the query.
        relation: The relation q of the query, counting inverses.

    Returns:
        Shape [N, NUM_SIMILARITY_FEATURES].
    """
    _, attribute = np.unique(queries[:, 1:], axis=0, return_inverse=True)
    entries = np.ones(len(queries)), (queries[:, 0], attribute)
    incidence = sp.coo_array(entries, (num_entities, len(queries))).toarray()
    incidence = incidence[:, incidence.any(axis=0)]  # [N, num_attributes]
    answers = np.zeros((num_entities, num_entities))  # Entry [x, t] is 1 if t answers (x, q, ?).
    answers[*queries[queries[:, 1] == relation, ::2].T] = 1

    weight = np.log(incidence.any(axis=1).sum() / incidence.sum(axis=0)) ** 2
    dot_products = incidence * weight @ incidence.T
    norm = np.sqrt(dot_products.diagonal() + SQUARED_NORM_EPS)
    similarity = dot_products / norm / norm[:, None]  # [N, N]

    is_neighbor = answers.any(axis=1) & (np.arange(num_entities) != entity)
    neighbor_similarity = similarity[entity] * is_neighbor
    rule_weight = incidence[entity] / (is_neighbor @ incidence + CONFIDENCE_PSEUDOCOUNT)
    known_answers = answers[entity]
    support = incidence * (known_answers @ incidence)  # [N, num_attributes]
    confidence_among_answers = support / (answers.any(axis=0) @ incidence + CONFIDENCE_PSEUDOCOUNT)
    confidence_among_all = support / (incidence.sum(axis=0) + CONFIDENCE_PSEUDOCOUNT)
    statistics = [
        (incidence @ rule_weight * is_neighbor) @ answers,
        (neighbor_similarity[:, None] * answers).max(axis=0),
        neighbor_similarity @ answers / (neighbor_similarity.sum() + SIMILARITY_SUM_EPS),
        neighbor_similarity**3 @ answers / ((neighbor_similarity**3).sum() + SIMILARITY_SUM_EPS),
        confidence_among_answers.max(axis=1, initial=0),
        (confidence_among_answers**2).sum(axis=1),
        similarity @ known_answers / max(known_answers.sum(), 1),
        confidence_among_all.max(axis=1, initial=0),
    ]
    return np.log1p(np.stack(statistics, axis=1) * FEATURE_SCALES)


def compute_similarity_features(
    index: SimilarityIndex, entity: np.ndarray, relation: np.ndarray, candidate_ids: np.ndarray
) -> Tensor:
    """Computes the similarity features of each query for each candidate, on the CPU.

    Args:
        index: The index of the graph.
        entity: The entity of each query, shape [B].
        relation: The relation of each query, counting inverses, shape [B].
        candidate_ids: Distinct global entity ids, shape [C].

    Returns:
        Shape [B, C, NUM_SIMILARITY_FEATURES].
    """
    shape = (len(entity), len(candidate_ids), NUM_SIMILARITY_FEATURES)
    out = torch.empty(shape, dtype=torch.float32, device="cpu")
    entity_row = np.zeros(len(index.attributes.inverse_norm), np.uint32)
    entity_row[candidate_ids] = np.arange(1, len(candidate_ids) + 1)
    hub_ptr, hub_rows = _group_candidates_by_hub(index.hubs, candidate_ids)
    candidates = _Candidates(entity_row, hub_ptr, hub_rows)
    inverse_norm = index.attributes.inverse_norm[candidate_ids]
    _compute_features(index, entity, relation, candidates, inverse_norm, view_rows(out.flatten(end_dim=1)))
    return out


@cpu_kernel
def _group_candidates_by_hub(hubs: HubAttributes, candidate_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns `hub_ptr` and `hub_rows` of `_Candidates`, by a counting sort."""
    cursor = np.zeros(hubs.num_hubs + 2, np.uint32)
    for row, entity in enumerate(candidate_ids):
        upcoming_entity = candidate_ids[min(row + PREFETCH_DISTANCE, len(candidate_ids) - 1)]
        prefetch_element(hubs.hub_index, hubs.entity_ptr[upcoming_entity])
        for entry in range(hubs.entity_ptr[entity], hubs.entity_ptr[entity + 1]):
            cursor[hubs.hub_index[entry] + np.uint32(2)] += 1
    for hub in range(hubs.num_hubs):
        cursor[hub + 2] += cursor[hub + 1]
    hub_rows = np.empty(cursor[-1], np.uint32)
    for row, entity in enumerate(candidate_ids):
        for entry in range(hubs.entity_ptr[entity], hubs.entity_ptr[entity + 1]):
            position = hubs.hub_index[entry] + np.uint32(1)
            hub_rows[cursor[position]] = row
            cursor[position] += 1
    return cursor[:-1], hub_rows


@cpu_kernel
def _compute_features(
    index: SimilarityIndex,
    entity: np.ndarray,
    relation: np.ndarray,
    candidates: _Candidates,
    inverse_norm: np.ndarray,
    features: np.ndarray,
) -> None:
    """Writes the `features` of all queries. `inverse_norm` is that of each candidate."""
    num_candidates = len(inverse_norm)
    for query in range(len(entity)):
        out = features[query * num_candidates : (query + 1) * num_candidates]
        for row in range(num_candidates):
            store_row(out, row, full_like_row(out, 0))
        attributes, values = _find_neighbor_contributions(index, entity[query], relation[query])
        _deliver_contributions(index, candidates, attributes, values, out)
        attributes, values = _find_answer_contributions(index, entity[query], relation[query])
        _deliver_contributions(index, candidates, attributes, values, out)
        for row in range(num_candidates):
            # Statistic 6 is a cosine, which still lacks the candidate's norm.
            statistics = load_row(out, row) * make_vector(out, (1, 1, 1, 1, 1, 1, inverse_norm[row], 1))
            store_row(out, row, log_lanes(1 + statistics * make_vector(out, FEATURE_SCALES)))


@cpu_leaf_kernel
def _plan_samples(ptr: np.ndarray, list_ids: np.ndarray, max_visits: int) -> tuple[int, int, int]:
    """Divides `max_visits` among the CSR lists `list_ids`.

    Returns:
        The number of leading lists to visit, the limit on the sample of each, and the total of the samples.
    """
    max_sample_size = max(max_visits // max(len(list_ids), 1), MIN_LIST_SAMPLE)
    num_visits = 0
    for num_lists, list_id in enumerate(list_ids):
        size: Any = np.int64(ptr[list_id + 1] - ptr[list_id])
        sample_size = min(size, max_sample_size)
        if num_visits + sample_size > max_visits:
            return num_lists, max_sample_size, num_visits
        num_visits += sample_size
    return len(list_ids), max_sample_size, num_visits


@cpu_kernel
def _find_neighbor_contributions(
    index: SimilarityIndex, source: int, relation: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the attribute (x, q) of each neighbor x, and its contribution to statistics 0 to 3."""
    graph = index.attributes
    all_attributes = get_attributes(graph, source)
    num_attributes, max_members, num_visits = _plan_samples(
        graph.attribute_ptr, all_attributes, index.max_visits
    )
    attribute_scale = len(all_attributes) / max(num_attributes, 1)
    max_neighbors = min(num_visits, len(graph.inverse_norm))

    neighbors = np.empty(max_neighbors, np.uint32)
    sums = np.zeros((max_neighbors, 2), np.float32)
    cases = np.empty(min(max_members, max_neighbors), np.uint32)
    num_neighbors = _sum_over_neighbors(
        graph,
        source,
        relation,
        all_attributes[:num_attributes],
        allocate_table(max_neighbors),
        cases,
        neighbors,
        sums,
    )

    values = np.zeros((num_neighbors, NUM_SIMILARITY_FEATURES), np.float32)
    answer_attributes = np.empty(num_neighbors, np.uint32)
    for row in range(num_neighbors):
        answer_attributes[row] = find_attribute(graph, neighbors[row], relation)
        values[row, 0] = attribute_scale * sums[row, 0]
        values[row, 1] = attribute_scale * sums[row, 1] * graph.inverse_norm[neighbors[row]]
    similarity = values[:, 1]
    cubed_similarity = similarity * similarity * similarity
    values[:, 2] = similarity / (similarity.sum() + SIMILARITY_SUM_EPS)
    values[:, 3] = cubed_similarity / (cubed_similarity.sum() + SIMILARITY_SUM_EPS)
    return answer_attributes, values


@cpu_leaf_kernel
def _sum_over_neighbors(
    graph: AttributeIndex,
    source: int,
    relation: int,
    attributes: np.ndarray,
    table: np.ndarray,
    cases: np.ndarray,
    neighbors: np.ndarray,
    sums: np.ndarray,
) -> int:
    """Lists the `neighbors` among the first `len(cases)` members of each attribute, and returns their number.

    Their rows of `sums` receive the summed confidence, and the dot product with the normalized `source`.
    """
    num_neighbors = 0
    for attribute in attributes:
        start = graph.attribute_ptr[attribute]
        stop = min(graph.attribute_ptr[attribute + 1], start + len(cases))
        num_cases = select_anchors(graph, graph.attribute_entities[start:stop], relation, cases)
        num_other_cases = 0
        for case in cases[:num_cases]:
            num_other_cases += case != source
        confidence = np.float32(1 / (num_other_cases + CONFIDENCE_PSEUDOCOUNT))
        weight = graph.weight[attribute] * graph.inverse_norm[source]
        for case in cases[:num_cases]:
            if case != source:
                row, num_neighbors = insert_key(table, neighbors, num_neighbors, case)
                sums[row, 0] += confidence
                sums[row, 1] += weight
    return num_neighbors


@cpu_kernel
def _find_answer_contributions(
    index: SimilarityIndex, source: int, relation: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the attributes of the known answers, and the contribution of each to statistics 4 to 7."""
    graph = index.attributes
    query_attribute = find_attribute(graph, source, relation)
    all_answers = (
        get_members(graph, query_attribute) if query_attribute >= 0 else graph.attribute_entities[:0]
    )
    num_answers, max_per_answer, num_visits = _plan_samples(graph.entity_ptr, all_answers, index.max_visits)
    answer_scale = len(all_answers) / max(num_answers, 1)
    max_attributes = min(num_visits, len(graph.weight))

    table = allocate_table(max_attributes)
    attributes = np.empty(max_attributes, np.uint32)
    sums = np.zeros((max_attributes, 2), np.float32)  # The visits, and the coordinate in the answers' mean.
    num_attributes = 0
    for answer in all_answers[:num_answers]:
        answer_attributes = get_attributes(graph, answer)
        attribute_scale = max(len(answer_attributes) / max_per_answer, 1)
        coordinate = np.float32(attribute_scale * graph.inverse_norm[answer] / num_answers)
        for attribute in answer_attributes[:max_per_answer]:
            prefetch_element(graph.attribute_ptr, attribute)
            row, num_attributes = insert_key(table, attributes, num_attributes, attribute)
            sums[row, 0] += np.float32(1)
            sums[row, 1] += coordinate

    inverse_relation = (relation + index.num_relations) % (2 * index.num_relations)
    members_per_visit = index.max_visits // max(num_visits, 1)
    values = np.zeros((num_attributes, NUM_SIMILARITY_FEATURES), np.float32)
    cases = np.empty(min(index.max_visits, len(graph.inverse_norm)), np.uint32)
    _compute_rule_statistics(
        graph, inverse_relation, attributes, sums, answer_scale, members_per_visit, cases, values
    )
    return attributes[:num_attributes], values


@cpu_leaf_kernel
def _compute_rule_statistics(
    graph: AttributeIndex,
    inverse_relation: int,
    attributes: np.ndarray,
    sums: np.ndarray,
    answer_scale: float,
    members_per_visit: int,
    cases: np.ndarray,
    values: np.ndarray,
) -> None:
    """Writes statistics 4 to 7 of each attribute to `values`. `cases` is a buffer."""
    for row in range(len(values)):
        upcoming_attribute = attributes[min(row + PREFETCH_DISTANCE, len(values) - 1)]
        prefetch_element(graph.attribute_entities, graph.attribute_ptr[upcoming_attribute])
        prefetch_element(graph.weight, upcoming_attribute)
        visits = sums[row, 0]
        start = graph.attribute_ptr[attributes[row]]
        size: Any = np.int64(graph.attribute_ptr[attributes[row] + 1] - start)
        # The first visit is the reason why the attribute is here, so it represents only itself.
        support = min(1 + answer_scale * (visits - 1), size)
        sample_size = min(min(members_per_visit, size) * int(visits), size, len(cases))
        # The cases are the members that answer any query with this relation.
        sample = graph.attribute_entities[start : start + sample_size]
        num_cases = select_anchors(graph, sample, inverse_relation, cases) * size / sample_size
        confidence = support / (max(num_cases, support) + CONFIDENCE_PSEUDOCOUNT)
        values[row, 4] = confidence
        values[row, 5] = confidence * confidence
        values[row, 6] = sums[row, 1] * graph.weight[attributes[row]]
        values[row, 7] = support / (size + CONFIDENCE_PSEUDOCOUNT)


@cpu_leaf_kernel
def _deliver_contributions(
    index: SimilarityIndex,
    candidates: _Candidates,
    attributes: np.ndarray,
    values: np.ndarray,
    out: np.ndarray,
) -> None:
    """Accumulates each row of `values` into the rows of `out` whose candidates have its attribute."""
    entity_row = candidates.entity_row
    for entry, attribute in enumerate(attributes):
        upcoming_attribute = attributes[min(entry + PREFETCH_DISTANCE, len(attributes) - 1)]
        prefetch_element(
            index.attributes.attribute_entities, index.attributes.attribute_ptr[upcoming_attribute]
        )
        v = values[entry]
        addend = make_vector(out, (v[0], 0, v[2], v[3], 0, v[5], v[6], 0))
        lower_bound = make_vector(out, (0, v[1], 0, 0, v[4], 0, 0, v[7]))
        start = index.attributes.attribute_ptr[attribute]
        stop = index.attributes.attribute_ptr[attribute + 1]
        if stop - start <= MAX_SMALL_ATTRIBUTE_SIZE:
            for member in index.attributes.attribute_entities[start:stop]:
                if entity_row[member]:
                    _accumulate_row(out, np.uint32(entity_row[member] - 1), addend, lower_bound)
        else:
            hub = index.hubs.attribute_hub[attribute]
            for row in candidates.hub_rows[candidates.hub_ptr[hub] : candidates.hub_ptr[hub + 1]]:
                _accumulate_row(out, row, addend, lower_bound)


@cpu_leaf_kernel
def _accumulate_row(out: np.ndarray, row: int, addend: Any, lower_bound: Any) -> None:
    """Sets `out[row] = max(out[row] + addend, lower_bound)`, which updates sums and maxima in one vector."""
    total = load_row(out, row) + addend
    store_row(out, row, select_lanes(total < lower_bound, lower_bound, total))
