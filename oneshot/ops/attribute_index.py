"""The incidence of entities and (relation, neighbor) attributes, which the similarity features count."""

from typing import Any, NamedTuple

import numpy as np

from oneshot.ops.jit import cpu_kernel, cpu_leaf_kernel
from oneshot.ops.query_keys import pack_query_keys

SQUARED_NORM_EPS = 1e-3  # Keeps the norm of an entity without attributes positive.
NUM_EXCLUSIVE_BITS = 48  # In `relation_mask`, for the most frequent relations. The others share the rest.
_HASH_MULTIPLIER = np.uint32(0x9E3779B9)  # 2^32 divided by the golden ratio.


class AttributeIndex(NamedTuple):
    """The incidence of entities and attributes, in CSR form in both directions.

    Attribute (x, r) belongs to the entities that answer the query (x, r, ?), which are its *members*.
    Attributes are sorted by their anchor entity x, and then by r. Relation ids count inverses.

    Members are listed in the order of `get_hash_order`, and an entity's attributes in that order of their
    anchors. A prefix of a list is therefore a random sample, and prefixes of different lists agree on which
    elements they include, which preserves their intersections.

    Attributes:
        entity_ptr: The offsets of each entity in `entity_attributes`, shape [N + 1].
        attribute_ptr: The offsets of each attribute in `attribute_entities`, shape [num_attributes + 1].
        attribute_entities: The members of each attribute, shape [2E].
        entity_attributes: The attributes of each entity, shape [2E].
        anchor_ptr: The first attribute with each anchor entity, shape [N + 1].
        attribute_relation: The r of each attribute, shape [num_attributes].
        weight: The squared IDF of each attribute, shape [num_attributes].
        inverse_norm: The inverse of the norm of each entity's attribute vector, shape [N].
        relation_bit: The bit of each relation r in `relation_mask`. Rare relations share bits. Shape [2R].
        relation_mask: The bits of the relations of each anchor's attributes, uint64 [N].
    """

    entity_ptr: np.ndarray
    attribute_ptr: np.ndarray
    attribute_entities: np.ndarray
    entity_attributes: np.ndarray
    anchor_ptr: np.ndarray
    attribute_relation: np.ndarray
    weight: np.ndarray
    inverse_norm: np.ndarray
    relation_bit: np.ndarray
    relation_mask: np.ndarray


class HubAttributes(NamedTuple):
    """The attributes that have many members, and a prefix of each entity's list of them.

    Attributes:
        num_hubs: The number of such attributes.
        attribute_hub: The index of each attribute among them, or -1, int32 [num_attributes].
        entity_ptr: The offsets of each entity in `hub_index`, shape [N + 1].
        hub_index: The sampled hub attributes of each entity, as such indices.
    """

    num_hubs: int
    attribute_hub: np.ndarray
    entity_ptr: np.ndarray
    hub_index: np.ndarray


def build_attribute_index(queries: np.ndarray, num_entities: int, num_relations: int) -> AttributeIndex:
    """Builds the index of a graph.

    Args:
        queries: Rows of entity, relation and answer, including the inverse of each row, shape [2E, 3].
        num_entities: The number of entities N.
        num_relations: The number of relations R, not counting inverses.
    """
    entity, relation, answer = queries.T
    entity_order = get_hash_order(np.arange(num_entities))
    entity_rank = np.empty(num_entities, np.int32)
    entity_rank[entity_order] = np.arange(num_entities)
    keys = pack_query_keys(entity, relation, entity_rank[answer], 2 * num_relations, num_entities)
    keys.sort()
    lists = _build_incidence_lists(keys, entity_order, 2 * num_relations)
    del keys
    entity_ptr, attribute_ptr, _, entity_attributes, anchor_ptr, attribute_relation = lists
    num_entities_with_attributes = np.float32(np.count_nonzero(np.diff(entity_ptr)))
    weight = np.log(num_entities_with_attributes / np.diff(attribute_ptr).astype(np.float32)) ** 2
    inverse_norm = _compute_inverse_norms(entity_ptr, entity_attributes, weight)
    rank = np.argsort(
        np.argsort(-np.bincount(attribute_relation, minlength=2 * num_relations), kind="stable")
    )
    shared_bit = NUM_EXCLUSIVE_BITS + rank % (64 - NUM_EXCLUSIVE_BITS)
    relation_bit = np.where(rank < NUM_EXCLUSIVE_BITS, rank, shared_bit).astype(np.uint64)
    relation_mask = _compute_relation_masks(anchor_ptr, attribute_relation, relation_bit)
    return AttributeIndex._make((*lists, weight, inverse_norm, relation_bit, relation_mask))


def build_hub_attributes(index: AttributeIndex, max_members: int, max_per_entity: int) -> HubAttributes:
    """Lists the attributes with more than `max_members` members, up to `max_per_entity` for each entity."""
    attribute_ids = np.flatnonzero(np.diff(index.attribute_ptr).astype(np.int64) > max_members)
    anchors = find_anchors(index, attribute_ids)
    hub_lists = _list_hub_attributes(index, attribute_ids, get_hash_order(anchors), max_per_entity)
    attribute_hub = np.full(len(index.weight), -1, np.int32)
    attribute_hub[attribute_ids] = np.arange(len(attribute_ids))
    return HubAttributes(len(attribute_ids), attribute_hub, *hub_lists)


def find_anchors(index: AttributeIndex, attribute_ids: np.ndarray) -> np.ndarray:
    """Returns the entity x of each attribute (x, r)."""
    # With another dtype, NumPy would convert all of `anchor_ptr`.
    return index.anchor_ptr.searchsorted(attribute_ids.astype(np.uint32), side="right") - 1


def get_hash_order(entity_ids: np.ndarray) -> np.ndarray:
    """Returns the indices that sort `entity_ids` by a hash. New entities do not reorder the others."""
    hashes = entity_ids.astype(np.uint32) * _HASH_MULTIPLIER
    keys = hashes.astype(np.uint64) << 32 | np.arange(len(hashes), dtype=np.uint64)
    return np.sort(keys).astype(np.uint32)


@cpu_kernel
def get_members(index: AttributeIndex, attribute: int) -> np.ndarray:
    """Returns the entities that have `attribute`."""
    return index.attribute_entities[index.attribute_ptr[attribute] : index.attribute_ptr[attribute + 1]]


@cpu_kernel
def get_attributes(index: AttributeIndex, entity: int) -> np.ndarray:
    """Returns the attributes of `entity`."""
    return index.entity_attributes[index.entity_ptr[entity] : index.entity_ptr[entity + 1]]


@cpu_leaf_kernel
def find_attribute(index: AttributeIndex, entity: int, relation: int) -> Any:
    """Returns the id of the attribute (`entity`, `relation`), or -1 if that query has no answer."""
    anchor_ptr, attribute_relation = index.anchor_ptr, index.attribute_relation
    position = np.uint64(anchor_ptr[np.uint64(entity)])
    size = np.uint64(anchor_ptr[np.uint64(entity) + np.uint64(1)]) - position
    if size == 0:
        return -1
    # A binary search whose comparisons compile to conditional moves.
    while size > 1:
        half = size >> np.uint64(1)
        position += half * np.uint64(attribute_relation[position + half] <= relation)
        size -= half
    return np.int64(position) if attribute_relation[position] == relation else -1


@cpu_kernel
def find_attributes(index: AttributeIndex, entity: np.ndarray, relation: np.ndarray) -> np.ndarray:
    """Calls `find_attribute` for each of a batch of queries."""
    attribute_ids = np.empty(len(entity), np.int64)
    for query in range(len(entity)):
        attribute_ids[query] = find_attribute(index, entity[query], relation[query])
    return attribute_ids


@cpu_leaf_kernel
def select_anchors(index: AttributeIndex, entities: np.ndarray, relation: int, out: np.ndarray) -> Any:
    """Writes those of `entities` that have an answer to `relation` to `out`, and returns their number."""
    bit = index.relation_bit[relation]
    count = np.uint64(0)
    for entity in entities:
        out[count] = entity  # Branch-free append, so that the cache misses of consecutive entities overlap.
        count += (index.relation_mask[entity] >> bit) & np.uint64(1)
    if bit < NUM_EXCLUSIVE_BITS:
        return np.int64(count)
    num_confirmed = 0
    for entity in out[:count]:
        out[num_confirmed] = entity
        num_confirmed += find_attribute(index, entity, relation) >= 0
    return num_confirmed


@cpu_kernel
def _compute_relation_masks(
    anchor_ptr: np.ndarray, attribute_relation: np.ndarray, relation_bit: np.ndarray
) -> np.ndarray:
    relation_mask = np.zeros(len(anchor_ptr) - 1, np.uint64)
    for anchor in range(len(relation_mask)):
        for attribute in range(anchor_ptr[anchor], anchor_ptr[anchor + 1]):
            relation_mask[anchor] |= np.uint64(1) << relation_bit[attribute_relation[attribute]]
    return relation_mask


@cpu_kernel
def _build_incidence_lists(
    keys: np.ndarray, entity_order: np.ndarray, num_directed_relations: int
) -> tuple[np.ndarray, ...]:
    """Returns the first six fields of `AttributeIndex`, from the sorted keys of the rows."""
    num_entities = len(entity_order)
    attribute_ptr = np.empty(len(keys) + 1, np.uint32)
    attribute_relation = np.empty(len(keys) + 1, np.uint32)
    attribute_entities = np.empty(len(keys), np.uint32)
    entity_attributes = np.empty(len(keys), np.uint32)
    entity_ptr = np.zeros(num_entities + 1, np.uint32)
    anchor_ptr = np.zeros(num_entities + 1, np.uint32)

    num_attributes = 0
    previous_attribute_key = -1
    for entry, key in enumerate(keys):
        attribute_key, member_rank = divmod(key, num_entities)
        attribute_entities[entry] = entity_order[member_rank]
        anchor, relation = divmod(attribute_key, num_directed_relations)
        is_new_attribute = attribute_key != previous_attribute_key
        # Branch-free append: the entry is overwritten unless this key starts a new attribute.
        attribute_ptr[num_attributes] = entry
        attribute_relation[num_attributes] = relation
        anchor_ptr[anchor + 1] += is_new_attribute
        # Every row has its inverse, so an entity has as many attributes as rows in which it is the anchor.
        entity_ptr[anchor + 1] += 1
        num_attributes += is_new_attribute
        previous_attribute_key = attribute_key
    attribute_ptr[num_attributes] = len(keys)
    for i in range(num_entities):
        entity_ptr[i + 1] += entity_ptr[i]
        anchor_ptr[i + 1] += anchor_ptr[i]

    cursor = entity_ptr.copy()
    for anchor in entity_order:
        attribute = np.int64(anchor_ptr[anchor])
        for entry in range(entity_ptr[anchor], entity_ptr[anchor + 1]):
            attribute += entry == attribute_ptr[attribute + 1]
            member = attribute_entities[entry]
            entity_attributes[cursor[member]] = attribute
            cursor[member] += 1
    # The copies release the unused parts of the arrays.
    return (
        entity_ptr,
        attribute_ptr[: num_attributes + 1].copy(),
        attribute_entities,
        entity_attributes,
        anchor_ptr,
        attribute_relation[:num_attributes].copy(),
    )


@cpu_kernel
def _compute_inverse_norms(
    entity_ptr: np.ndarray, entity_attributes: np.ndarray, weight: np.ndarray
) -> np.ndarray:
    inverse_norm = np.empty(len(entity_ptr) - 1, np.float32)
    for entity in range(len(inverse_norm)):
        squared_norm = SQUARED_NORM_EPS
        for attribute in entity_attributes[entity_ptr[entity] : entity_ptr[entity + 1]]:
            squared_norm += weight[attribute]
        inverse_norm[entity] = 1 / np.sqrt(squared_norm)
    return inverse_norm


@cpu_kernel
def _list_hub_attributes(
    index: AttributeIndex, attribute_ids: np.ndarray, hub_order: np.ndarray, max_per_entity: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the last two fields of `HubAttributes`."""
    entity_ptr = np.zeros(len(index.entity_ptr), np.uint32)
    for attribute in attribute_ids:
        for entity in get_members(index, attribute):
            entity_ptr[entity + 1] += 1
    for entity in range(len(entity_ptr) - 1):
        entity_ptr[entity + 1] = entity_ptr[entity] + min(entity_ptr[entity + 1], max_per_entity)

    hub_index = np.empty(entity_ptr[-1], np.uint32)
    cursor = entity_ptr.copy()
    for hub in hub_order:
        for entity in get_members(index, attribute_ids[hub]):
            if cursor[entity] < entity_ptr[entity + 1]:
                hub_index[cursor[entity]] = hub
                cursor[entity] += 1
    return entity_ptr, hub_index
