"""Features that the graph provides for the next token of each partial path."""

import numpy as np
import torch
from torch import Tensor

from oneshot.ops.indexing import expand_ranges
from oneshot.runtime.device import to_device
from oneshot.selfhier.lookahead import END_MASS, to_probability_feature
from oneshot.selfhier.path_transformer import NUM_RELATION_EDGE_FEATURES, EdgeLogitFeatures
from oneshot.selfhier.path_vocabulary import LOG_COUNT_DIVISOR, PathVocabulary


class NextHops:
    """The edges that extend partial paths without revisiting an entity, sorted by path and then by relation.

    A partial path has at most two hops, so the root and its last two entities are all that it has visited.

    Args:
        vocabulary: The vocabulary of the B queries.
        last_entity: Local id of the last entity of each path, or of the root if it has no hop, shape [B, P].
        previous_entity: Local id of the entity before that, or of the root if there is none, shape [B, P].
        num_hops: The number of hops of each path, shape [B, P].
    """

    def __init__(
        self,
        vocabulary: PathVocabulary,
        last_entity: np.ndarray,
        previous_entity: np.ndarray,
        num_hops: np.ndarray,
    ) -> None:
        self._vocabulary = vocabulary
        adjacency = vocabulary.adjacency
        batch_size, num_paths = last_entity.shape
        nodes = (last_entity + vocabulary.node_offset[:, None]).ravel()
        path_index, edge_index = expand_ranges(adjacency.indptr[nodes], adjacency.indptr[nodes + 1])
        query_index = path_index // num_paths
        target = adjacency.target[edge_index] - vocabulary.node_offset[query_index]
        is_unvisited = (
            (target != last_entity.ravel()[path_index])
            & (target != previous_entity.ravel()[path_index])
            & (target != vocabulary.root[query_index])
        )

        # Each of these has one entry for each remaining edge.
        self._query_index = query_index[is_unvisited]
        self._path_index = path_index[is_unvisited]
        self._target = target[is_unvisited]
        self._relation = adjacency.relation[edge_index[is_unvisited]]
        mass = vocabulary.reachable_mass
        hop_index = num_hops.ravel()[self._path_index]
        self._edge_mass = mass[hop_index, :, self._query_index, self._target].sum(axis=1)

        # [B * P]. A path without hops is at the root, whose mass is zero in every row, row -1 included.
        self._end_mass = mass[num_hops - 1, END_MASS, np.arange(batch_size)[:, None], last_entity].ravel()

    def compute_relation_features(self) -> EdgeLogitFeatures:
        """Computes the features of each relation that extends a path, and of each path's end token.

        The features of a relation are the constant 1, the log of its number of edges, and the reachable mass
        of these edges. The end token has only the last: the mass of ending at the path's last entity.
        """
        group_keys = (self._path_index << 32) | self._relation
        group_starts = np.flatnonzero(np.diff(group_keys, prepend=-1))
        num_groups = len(group_starts)
        group_sizes = np.diff(group_starts, append=len(group_keys))
        group_mass = np.add.reduceat(self._edge_mass, group_starts)

        all_paths = np.arange(len(self._end_mass))
        features = np.zeros((num_groups + len(all_paths), NUM_RELATION_EDGE_FEATURES), np.float32)
        features[:num_groups, 0] = 1
        features[:num_groups, 1] = np.log(group_sizes) / LOG_COUNT_DIVISOR
        features[:, 2] = to_probability_feature(np.append(group_mass, self._end_mass))
        path_index = np.append(self._path_index[group_starts], all_paths)
        token = np.append(self._relation[group_starts], np.full_like(all_paths, self._vocabulary.end_token))
        return self._build_features(path_index, token, torch.from_numpy(features))

    def compute_entity_features(self, next_relation: np.ndarray) -> EdgeLogitFeatures:
        """Computes the features of each entity that an edge of a path's next relation leads to.

        They are the entity's token features, followed by the reachable mass of the edge.

        Args:
            next_relation: The relation that extends each path, counting inverses, with B * P elements.
        """
        edges = np.flatnonzero(self._relation == next_relation.ravel()[self._path_index])
        target = self._target[edges]
        token_features = self._vocabulary.tokens.features[self._query_index[edges], target]
        mass_feature = torch.from_numpy(to_probability_feature(self._edge_mass[edges])).to(token_features)
        features = torch.column_stack([token_features, mass_feature])
        return self._build_features(self._path_index[edges], target, features)

    def _build_features(
        self, path_index: np.ndarray, token: np.ndarray, features: Tensor
    ) -> EdgeLogitFeatures:
        """Moves the arrays to the device of the vocabulary."""
        device = self._vocabulary.device
        return EdgeLogitFeatures(to_device(path_index, device), to_device(token, device), features.to(device))
