"""Ridge regression of one attribute on an entity's other attributes, in closed form (Steck's EASE, 2019).

The *regressors* are the attributes with the most members (see `AttributeIndex`), and indicators of answering
the most frequent relations. Let X [N, H] be their incidence matrix, and P = (X'X + RIDGE_PENALTY * I)^-1. The
coefficients that predict an attribute with the incidence vector y are P X'y. If that attribute is regressor h
itself, it is left out, and the coefficients are -P[h] / P[h, h] with 0 at h. One inversion therefore fits the
regressions of all attributes, and a query only sums rows of P.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch

from oneshot.ops.attribute_index import AttributeIndex, find_anchors, find_attributes
from oneshot.ops.counts import count_cooccurrences
from oneshot.ops.indexing import expand_ranges

RIDGE_PENALTY = 100.0
MIN_REGRESSOR_MEMBERS = 8  # The penalty leaves a rarer attribute almost no coefficient.
MAX_RELATION_REGRESSORS = 128
MAX_SAMPLED_ANSWERS = 1024  # X'y is estimated from this many members of an attribute.


class RegressionIndex(NamedTuple):
    """The fitted regressions of a graph. The attributes precede the relations among the H regressors.

    Attributes:
        attribute_ids: The sorted ids of the attributes that are regressors.
        anchor, relation: The entity x and the relation r of each such attribute (x, r).
        incidence: X, shape [N, H].
        precision: P, float32 [H, H].
    """

    attribute_ids: np.ndarray
    anchor: np.ndarray
    relation: np.ndarray
    incidence: sp.csr_array
    precision: np.ndarray


def build_regression_index(
    attributes: AttributeIndex, answer_counts: sp.csr_array, max_attributes: int
) -> RegressionIndex:
    """Selects the regressors and inverts their Gram matrix.

    Args:
        attributes: The attributes of the graph.
        answer_counts: How often each entity answers each relation, shape [N, 2R].
        max_attributes: The limit on the attributes among the regressors.
    """
    attribute_ids = _select_largest(np.diff(attributes.attribute_ptr), max_attributes)
    relation_ids = _select_largest(np.bincount(answer_counts.indices), MAX_RELATION_REGRESSORS)
    ptr = attributes.attribute_ptr
    member_lists = [attributes.attribute_entities[ptr[index] : ptr[index + 1]] for index in attribute_ids]
    members = np.concatenate([np.empty(0, np.uint32), *member_lists]).view(np.int32)
    member_ptr = np.cumsum([0, *map(len, member_lists)], dtype=np.int32)
    shape = (answer_counts.shape[0], len(attribute_ids))
    attribute_incidence = sp.csc_array(
        (np.ones(len(members), np.float32), members, member_ptr), shape
    ).tocsr()
    incidence = sp.hstack([attribute_incidence, answer_counts[:, relation_ids]], format="csr")
    incidence.sum_duplicates()  # Splits that are concatenated may share triples.
    incidence.data[:] = 1

    gram = count_cooccurrences(incidence.indptr, incidence.indices, incidence.shape[1]).astype(np.float64)
    gram[np.diag_indices_from(gram)] += RIDGE_PENALTY
    precision = torch.cholesky_inverse(torch.linalg.cholesky(torch.from_numpy(gram)))
    return RegressionIndex(
        attribute_ids=attribute_ids,
        anchor=find_anchors(attributes, attribute_ids),
        relation=attributes.attribute_relation[attribute_ids].astype(np.int64),
        incidence=incidence,
        precision=precision.numpy().astype(np.float32, order="C"),
    )


def compute_targets(
    index: RegressionIndex, attributes: AttributeIndex, entity: np.ndarray, relation: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Prepares the regression of the attribute (`entity`, `relation`) of each of B queries.

    Returns:
        The vectors whose product with P gives the coefficients, float32 [B, H], and the mask [B, H] of each
        query's own regressor, whose coefficient must then be set to 0.
    """
    num_regressors = len(index.precision)
    attribute = find_attributes(attributes, entity, relation)
    is_own_regressor = np.zeros((len(entity), num_regressors), bool)
    is_own_regressor[:, : len(index.attribute_ids)] = attribute[:, None] == index.attribute_ids

    starts = attributes.attribute_ptr[attribute].astype(np.int64)
    needs_sample = (attribute >= 0) & ~is_own_regressor.any(axis=1)
    sizes = np.where(needs_sample, attributes.attribute_ptr[attribute + 1] - starts, 0)
    query, positions = expand_ranges(starts, starts + np.minimum(sizes, MAX_SAMPLED_ANSWERS))
    answers = attributes.attribute_entities[positions]
    answer_index, entries = expand_ranges(
        index.incidence.indptr[answers], index.incidence.indptr[answers + 1]
    )
    cells = query[answer_index] * num_regressors + index.incidence.indices[entries]
    counts = np.bincount(cells, minlength=is_own_regressor.size).reshape(is_own_regressor.shape)
    scale = np.maximum(sizes / MAX_SAMPLED_ANSWERS, 1)[:, None]
    targets = scale * counts - is_own_regressor / index.precision.diagonal()
    return targets.astype(np.float32), is_own_regressor


def _select_largest(sizes: np.ndarray, max_count: int) -> np.ndarray:
    """Returns the sorted indices of the `max_count` largest `sizes` that are large enough for a regressor."""
    ids = np.flatnonzero(sizes >= MIN_REGRESSOR_MEMBERS)
    return np.sort(ids[np.argsort(-sizes[ids].astype(np.int64), kind="stable")[:max_count]])
