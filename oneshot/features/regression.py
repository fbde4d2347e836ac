"""Candidate features from linear regressions on the neighborhood of an entity."""

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from oneshot.data.queries import invert_relation
from oneshot.features.candidate_features import FLOAT32_BYTES, LOG_DIVISOR, CandidateFeature
from oneshot.features.graph_context import GraphContext, SampledQueries
from oneshot.features.similarity import get_attribute_index
from oneshot.features.sparse_product import multiply_entity_rows
from oneshot.ops.embedding_bag import CSRMatrix
from oneshot.ops.regression import (
    MAX_RELATION_REGRESSORS,
    RegressionIndex,
    build_regression_index,
    compute_targets,
)
from oneshot.runtime.device import to_device

# A prediction estimates a probability, which is usually far below 1.
LOG_CHANNEL_SCALE = 100
LINEAR_CHANNEL_SCALE = 3
INDEX_BYTES_PER_TRIPLE = 25  # The incidence matrices of the training and validation contexts.
BYTES_PER_GRAM_ENTRY = 32  # The copies that the inversion makes.


class RegressionFeature(CandidateFeature):
    """Two predictions of the triple (u, q, t) by the regressions that `oneshot.ops.regression` defines.

    The *forward* prediction is that of the attribute (u, q) from the other attributes of the candidate t. The
    *backward* prediction is that of the attribute (t, inverse of q) from the other attributes of u, and is 0
    unless that attribute is a regressor. Each has a logarithmic and a linear channel.

    Args:
        max_attributes: The limit on the attributes among the regressors.
    """

    name = "regression"
    num_channels = 4
    disable_hint = "Lower --set regressors."

    def __init__(self, max_attributes: int) -> None:
        self.max_attributes = max_attributes

    def compute_values(self, context: GraphContext, queries: SampledQueries, candidate_ids: Tensor) -> Tensor:
        predictions = self.compute_predictions(context, queries.entity, queries.relation, candidate_ids)
        channels = predictions[0].new_empty(self.num_channels, len(queries), len(candidate_ids))
        for (log_channel, linear_channel), prediction in zip(channels.split(2), predictions, strict=True):
            torch.mul(prediction, LINEAR_CHANNEL_SCALE, out=linear_channel)
            torch.clamp(prediction, min=0, out=log_channel)
            log_channel.mul_(LOG_CHANNEL_SCALE).add_(1).log_().div_(LOG_DIVISOR)
        return channels.permute(1, 2, 0)

    def compute_predictions(
        self, context: GraphContext, entity: np.ndarray, relation: np.ndarray, candidate_ids: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Computes the forward and backward predictions, each of shape [num_queries, num_candidates]."""
        index = self._get_index(context)
        incidence, precision, anchor = context.get_index(self._build_device_index)
        targets, is_own_regressor = compute_targets(index, get_attribute_index(context), entity, relation)
        coefficients = _multiply_sparse(sp.csr_array(targets), precision)
        coefficients.masked_fill_(to_device(is_own_regressor, context.device), 0)
        forward = multiply_entity_rows(coefficients, incidence, candidate_ids)

        source_rows = index.incidence[entity]
        residual = _multiply_sparse(source_rows, precision) / precision.diagonal()
        source_predictions = to_device(source_rows.toarray(), context.device) - residual  # [num_queries, H]
        has_inverse_relation = invert_relation(relation, context.num_relations)[:, None] == index.relation
        column = torch.searchsorted(candidate_ids, anchor).clamp_(max=len(candidate_ids) - 1)
        is_selected = to_device(has_inverse_relation, context.device) & (candidate_ids[column] == anchor)
        selected_predictions = source_predictions[:, : len(anchor)] * is_selected
        return forward, torch.zeros_like(forward).scatter_add_(
            1, column.expand(len(entity), -1), selected_predictions
        )

    def build_indexes(self, context: GraphContext) -> None:
        self._get_index(context)

    def estimate_bytes(self, context: GraphContext, num_candidates: int) -> float:
        return 3 * FLOAT32_BYTES * self.num_channels * (num_candidates + self.max_attributes)

    def estimate_index_bytes(self, num_entities: int, num_triples: int) -> float:
        num_regressors = min(self.max_attributes, num_triples) + MAX_RELATION_REGRESSORS
        return INDEX_BYTES_PER_TRIPLE * num_triples + BYTES_PER_GRAM_ENTRY * num_regressors**2

    def _get_index(self, context: GraphContext) -> RegressionIndex:
        return context.get_index(self._build_index, f"regression {self.max_attributes}")

    def _build_index(self, context: GraphContext) -> RegressionIndex:
        return build_regression_index(
            get_attribute_index(context), context.answer_counts, self.max_attributes
        )

    def _build_device_index(self, context: GraphContext) -> tuple[CSRMatrix, Tensor, Tensor]:
        """Returns the index's `incidence`, `precision` and `anchor` on the device."""
        index = self._get_index(context)
        device = context.device
        incidence = CSRMatrix.from_scipy(index.incidence, device)
        return incidence, to_device(index.precision, device), to_device(index.anchor, device)


def _multiply_sparse(matrix: sp.csr_array, table: Tensor) -> Tensor:
    """Computes `matrix @ table` on the device of `table`, whose rows are too wide for `ops.embedding_bag`."""
    if not matrix.nnz:
        return table.new_zeros(matrix.shape[0], table.shape[1])
    indptr, indices, data = CSRMatrix.from_scipy(matrix, table.device)
    return torch.nn.functional.embedding_bag(indices, table, indptr[:-1], mode="sum", per_sample_weights=data)
