"""`oneshot.ops.similarity` in tensor operations, for all queries at once. That module defines the terms.

It takes the same samples as the CPU kernel and runs on any device, so it is also that kernel's reference.
"""

import numpy as np
import torch
from torch import Tensor

from oneshot.ops.indexing import expand_ranges
from oneshot.ops.similarity import (
    CONFIDENCE_PSEUDOCOUNT,
    FEATURE_SCALES,
    MAX_SMALL_ATTRIBUTE_SIZE,
    MAXIMUM_FEATURES,
    MIN_LIST_SAMPLE,
    SIMILARITY_SUM_EPS,
    SimilarityIndex,
)
from oneshot.runtime.device import to_device

Contributions = tuple[Tensor, Tensor, Tensor]
"""The query [n], the attribute [n], and the values of four consecutive statistics [4, n]."""


class GPUSimilarityIndex:
    """A `SimilarityIndex` on a device.

    Args:
        index: The index of the graph.
        device: The device that it is copied to.
    """

    def __init__(self, index: SimilarityIndex, device: torch.device) -> None:
        def copy_ids(array: np.ndarray) -> Tensor:
            return to_device(array.view(np.int32), device)

        graph = index.attributes
        self.max_visits = index.max_visits
        self.num_relations = index.num_relations
        self.num_attributes = len(graph.weight)
        self.entity_ptr = copy_ids(graph.entity_ptr)
        self.entity_attributes = copy_ids(graph.entity_attributes)
        self.attribute_ptr = copy_ids(graph.attribute_ptr)
        self.attribute_entities = copy_ids(graph.attribute_entities)
        self.weight = to_device(graph.weight, device)
        self.inverse_norm = to_device(graph.inverse_norm, device)
        anchor = np.repeat(np.arange(len(graph.inverse_norm)), np.diff(graph.anchor_ptr))
        # The last key exceeds all others, so that a search always ends inside the array.
        keys = np.append(anchor * 2 * index.num_relations + graph.attribute_relation, np.iinfo(np.int64).max)
        self.attribute_keys = to_device(keys, device)
        self.hub_attribute_ids = to_device(np.flatnonzero(index.hubs.attribute_hub >= 0), device)
        self.hub_ptr = copy_ids(index.hubs.entity_ptr)
        self.hub_index = copy_ids(index.hubs.hub_index)

    def compute_features(self, entity: np.ndarray, relation: np.ndarray, candidate_ids: Tensor) -> Tensor:
        """Computes the similarity features of each query and candidate.

        Args:
            entity: The source entity of each query, shape [B].
            relation: The relation of each query, counting inverses, shape [B].
            candidate_ids: Distinct entity ids on the device, shape [C].

        Returns:
            Shape [B, C, 8].
        """
        source, query_relation = to_device(np.stack([entity, relation]), candidate_ids.device)
        out = self.weight.new_zeros(len(FEATURE_SCALES), len(entity) * len(candidate_ids))
        stages = (self._find_neighbor_contributions, self._find_answer_contributions)
        for first_feature, find_contributions in zip((0, 4), stages, strict=True):
            query, attribute, values = find_contributions(source, query_relation)
            entry, row = self._find_candidate_members(attribute, candidate_ids)
            cell = query[entry] * len(candidate_ids) + row
            for feature, feature_values in enumerate(values, first_feature):
                if feature in MAXIMUM_FEATURES:
                    out[feature].scatter_reduce_(0, cell, feature_values[entry], "amax")
                else:
                    out[feature].index_add_(0, cell, feature_values[entry])
        out = out.view(len(FEATURE_SCALES), len(entity), len(candidate_ids))
        out[6] *= self.inverse_norm[candidate_ids]
        out *= to_device(np.array(FEATURE_SCALES, np.float32), out.device)[:, None, None]
        return out.log1p_().permute(1, 2, 0).contiguous()

    def _find_neighbor_contributions(self, source: Tensor, relation: Tensor) -> Contributions:
        """Computes statistics 0 to 3 for the attribute (x, q) of each neighbor x."""
        query, attribute, scale, max_members = self._plan_samples(
            self.entity_ptr, self.entity_attributes, source, self.attribute_ptr
        )
        entry, member, _ = _sample_lists(self.attribute_ptr, self.attribute_entities, attribute, max_members)
        answer_attribute = self._find_attributes(member, relation[query[entry]])
        cases = ((answer_attribute >= 0) & (member != source[query[entry]])).nonzero()[:, 0]
        entry = entry[cases]

        confidence = scale / (_count_by_index(entry, len(query)) + CONFIDENCE_PSEUDOCOUNT)
        weight = scale * self.weight[attribute] * self.inverse_norm[source[query]]
        query, attribute, group = self._group_pairs(query[entry], answer_attribute[cases])
        similarity = _sum_by_index(weight[entry] * self.inverse_norm[member[cases]], group, len(query))
        fractions = [
            values / (_sum_by_index(values, query, len(source))[query] + SIMILARITY_SUM_EPS)
            for values in (similarity, similarity**3)
        ]
        summed_confidence = _sum_by_index(confidence[entry], group, len(query))
        return query, attribute, torch.stack([summed_confidence, similarity, *fractions])

    def _find_answer_contributions(self, source: Tensor, relation: Tensor) -> Contributions:
        """Computes statistics 4 to 7 for each attribute of the known answers."""
        query_attribute = self._find_attributes(source, relation)
        answered_queries = (query_attribute >= 0).nonzero()[:, 0]
        entry, answer, answer_scale, max_per_answer = self._plan_samples(
            self.attribute_ptr, self.attribute_entities, query_attribute[answered_queries], self.entity_ptr
        )
        query = answered_queries[entry]
        num_answers = _count_by_index(query, len(source))[query]
        entry, attribute, scale = _sample_lists(
            self.entity_ptr, self.entity_attributes, answer, max_per_answer
        )
        coordinate = scale * (self.inverse_norm[answer] / num_answers)[entry]
        query, attribute, group = self._group_pairs(query[entry], attribute)
        visits = _count_by_index(group, len(query))
        num_represented = _sum_by_index(answer_scale[entry], group, len(query))

        size = self.attribute_ptr[attribute + 1] - self.attribute_ptr[attribute]
        support = torch.minimum(1 + num_represented * (visits - 1) / visits, size)
        members_per_visit = self.max_visits // _sum_by_index(visits, query, len(source))[query]
        max_members = torch.minimum(members_per_visit, size) * visits
        entry, member, scale = _sample_lists(
            self.attribute_ptr, self.attribute_entities, attribute, max_members
        )
        inverse_relation = (relation + self.num_relations) % (2 * self.num_relations)
        is_case = self._find_attributes(member, inverse_relation[query[entry]]) >= 0
        num_cases = _sum_by_index(is_case * scale, entry, len(query))
        confidence = support / (torch.maximum(num_cases, support) + CONFIDENCE_PSEUDOCOUNT)
        similarity = _sum_by_index(coordinate, group, len(query)) * self.weight[attribute]
        confidence_among_all = support / (size + CONFIDENCE_PSEUDOCOUNT)
        return query, attribute, torch.stack([confidence, confidence**2, similarity, confidence_among_all])

    def _plan_samples(
        self, ptr: Tensor, values: Tensor, row_ids: Tensor, list_ptr: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Divides `max_visits` for each CSR row in `row_ids` among the lists of `list_ptr` that it names.

        Returns:
            For each list to visit: its index into `row_ids`, its id, the number of lists that it represents,
            and the limit on its sample.
        """
        row, list_ids, _ = _sample_lists(ptr, values, row_ids, self.max_visits)
        num_lists = (ptr[row_ids + 1] - ptr[row_ids]).long()[row]
        max_sample_size = (self.max_visits // num_lists).clamp_(min=MIN_LIST_SAMPLE)
        sample_size = torch.minimum(list_ptr[list_ids + 1] - list_ptr[list_ids], max_sample_size)
        total = sample_size.cumsum(0)
        num_visits = total - (total - sample_size)[torch.searchsorted(row, row)]
        visited = (num_visits <= self.max_visits).nonzero()[:, 0]
        row = row[visited]
        scale = num_lists[visited] / _count_by_index(row, len(row_ids))[row]
        return row, list_ids[visited], scale, max_sample_size[visited]

    def _find_candidate_members(self, attribute: Tensor, candidate_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the index into `attribute` and the candidate's row for each attribute of a candidate."""
        starts = self.attribute_ptr[attribute].long()
        stops = self.attribute_ptr[attribute + 1].long()
        is_hub = stops - starts > MAX_SMALL_ATTRIBUTE_SIZE
        small_entry, position = expand_ranges(starts, stops.where(~is_hub, starts))
        entity_row = candidate_ids.new_full((len(self.inverse_norm),), -1)
        entity_row.scatter_(0, candidate_ids, torch.arange(len(candidate_ids), device=candidate_ids.device))
        small_row = entity_row[self.attribute_entities[position]]
        candidate_pairs = (small_row >= 0).nonzero()[:, 0]

        row, position = expand_ranges(self.hub_ptr[candidate_ids], self.hub_ptr[candidate_ids + 1])
        candidate_attributes, order = self.hub_attribute_ids[self.hub_index[position]].sort()
        hub_entry, position = expand_ranges(
            torch.searchsorted(candidate_attributes, attribute),
            torch.searchsorted(candidate_attributes, attribute, right=True),
        )
        hub_row = row[order][position]
        return torch.cat([small_entry[candidate_pairs], hub_entry]), torch.cat(
            [small_row[candidate_pairs], hub_row]
        )

    def _find_attributes(self, entity: Tensor, relation: Tensor) -> Tensor:
        """Returns the id of each attribute (`entity`, `relation`), or -1 where that query has no answer."""
        keys = entity * (2 * self.num_relations) + relation
        position = torch.searchsorted(self.attribute_keys, keys)
        return position.masked_fill_(self.attribute_keys[position] != keys, -1)

    def _group_pairs(self, query: Tensor, attribute: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the distinct pairs of `query` and `attribute`, and the index of each pair among them."""
        keys, group = (query * self.num_attributes + attribute).unique(return_inverse=True)
        return keys // self.num_attributes, keys % self.num_attributes, group


def _sample_lists(
    ptr: Tensor, values: Tensor, list_ids: Tensor, max_samples: Tensor | int
) -> tuple[Tensor, Tensor, Tensor]:
    """Takes the first `max_samples` elements of CSR lists.

    Returns:
        For each of them: its index into `list_ids`, its value, and the number of elements that it represents.
    """
    starts = ptr[list_ids].long()
    sizes = ptr[list_ids + 1] - starts
    sample_sizes = sizes.clamp(max=max_samples)
    entry, position = expand_ranges(starts, starts + sample_sizes)
    return entry, values[position].long(), (sizes / sample_sizes)[entry]


def _sum_by_index(values: Tensor, index: Tensor, size: int) -> Tensor:
    return values.new_zeros(size).index_add_(0, index, values)


def _count_by_index(index: Tensor, size: int) -> Tensor:
    """Computes `torch.bincount(index, minlength=size)` without synchronizing a GPU."""
    return _sum_by_index(torch.ones_like(index), index, size)
