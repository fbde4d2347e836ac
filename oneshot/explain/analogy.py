"""Analogies: evidence from the whole graph for an answer that no path of the subgraph supports.

The score of such an answer depends mostly on the similarity features of `oneshot.ops.similarity`. This module
finds the most confident rule of the form that they count: "an entity with this attribute is an answer", where
an attribute is a (relation, neighbor) pair.
"""

from dataclasses import dataclass, replace

import numpy as np

from oneshot.data.queries import invert_relation
from oneshot.features import GraphContext, get_attribute_index
from oneshot.ops.attribute_index import find_anchors
from oneshot.ops.indexing import expand_ranges
from oneshot.ops.similarity import CONFIDENCE_PSEUDOCOUNT

Hop = tuple[int, int, int]
"""A global source id, a directed relation id (which counts inverses) and a global target id."""


@dataclass(frozen=True)
class AnalogyRule:
    """The rule that entities which share an attribute with one endpoint are linked to the other endpoint.

    Attributes:
        support: The number of entities that have the attribute and the link.
        body_support: The number of entities that have the attribute, excluding the endpoint itself.
        shared_entity: The global id of the attribute's neighbor.
        hops: A path of three hops from the source entity to the answer, through one supporting entity and
            `shared_entity`.
    """

    support: int
    body_support: int
    shared_entity: int
    hops: list[Hop]

    @property
    def confidence(self) -> float:
        """The smoothed confidence, as the similarity features compute it."""
        return self.support / (self.body_support + CONFIDENCE_PSEUDOCOUNT)


def find_best_analogy(context: GraphContext, entity: int, relation: int, answer: int) -> AnalogyRule | None:
    """Finds the most confident rule over the attributes of the answer and those of the source entity.

    Args:
        context: The graph in which to count.
        entity: The global id of the source entity.
        relation: The directed id of the query relation.
        answer: The global id of the answer.

    Returns:
        The rule, or None if no rule has any support.
    """
    num_relations = context.num_relations
    answer_rule = _find_best_rule(context, entity, relation, answer)
    entity_rule = _find_best_rule(context, answer, invert_relation(relation, num_relations), entity)
    if entity_rule is not None:
        reversed_hops = [
            (target, invert_relation(hop_relation, num_relations), source)
            for source, hop_relation, target in reversed(entity_rule.hops)
        ]
        entity_rule = replace(entity_rule, hops=reversed_hops)
    rules = [rule for rule in (answer_rule, entity_rule) if rule is not None]
    return max(rules, key=lambda rule: rule.confidence, default=None)


def _find_best_rule(context: GraphContext, source: int, relation: int, target: int) -> AnalogyRule | None:
    """Finds the attribute of `target` that best predicts the known answers of (source, relation, ?)."""
    index = get_attribute_index(context)
    answer_mask = context.get_answer_mask(source, relation)  # [num_entities]
    answer_mask[[source, target]] = False

    attribute_ids = np.sort(index.entity_attributes[index.entity_ptr[target] : index.entity_ptr[target + 1]])
    anchor_entities = find_anchors(index, attribute_ids)
    has_other_anchor = ~np.isin(anchor_entities, [source, target])
    attribute_ids = attribute_ids[has_other_anchor]
    anchor_entities = anchor_entities[has_other_anchor]  # [num_attributes]

    # Concatenate the entities that have each attribute.
    starts = index.attribute_ptr[attribute_ids].astype(np.int64)
    stops = index.attribute_ptr[attribute_ids + 1].astype(np.int64)
    attribute_index, positions = expand_ranges(starts, stops)
    member_ids = index.attribute_entities[positions]  # [num_members]
    is_supporting = answer_mask[member_ids] & (member_ids != anchor_entities[attribute_index])
    if not is_supporting.any():
        return None

    member_counts = stops - starts  # [num_attributes]
    offsets = member_counts.cumsum() - member_counts
    support = np.add.reduceat(is_supporting, offsets, dtype=np.int64)
    body_support = member_counts - 1  # `target` itself has each attribute.
    best_index = int(np.argmax(support / (body_support + CONFIDENCE_PSEUDOCOUNT)))

    similar_entity = int(member_ids[is_supporting & (attribute_index == best_index)].min())
    shared_entity = int(anchor_entities[best_index])
    attribute_relation = int(index.attribute_relation[attribute_ids[best_index]])
    hops = [
        (source, relation, similar_entity),
        (similar_entity, invert_relation(attribute_relation, context.num_relations), shared_entity),
        (shared_entity, attribute_relation, target),
    ]
    return AnalogyRule(int(support[best_index]), int(body_support[best_index]), shared_entity, hops)
