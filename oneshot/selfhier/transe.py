"""TransE (Bordes et al., 2013), whose embeddings define the hierarchy."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, normalize

from oneshot.training.sparse_embedding import SampledRows, get_answer_vectors, sample_query_batch

TRANSE_BATCH_SIZE = 512  # Triples in each step. Each gives a tail query and a head query.
NUM_NEGATIVES = 2  # For each query.
# Distances are divided by sqrt(channels), so that one margin and one learning rate suit any width.
MARGIN = 0.3
LEARNING_RATE = 4.0
RELATION_LR_DIVISOR = 8  # Relations learn this many times slower than entities.


def train_transe(
    triples: np.ndarray,
    num_entities: int,
    num_relations: int,
    channels: int,
    num_steps: int,
    rng: np.random.Generator,
) -> tuple[Tensor, Tensor]:
    """Trains TransE on the CPU, by SGD on a margin loss over L1 distances.

    A step updates only the entity rows that it samples. The learning rate decays linearly to zero.

    Args:
        triples: Head, relation and tail ids, shape [num_triples, 3].
        num_entities: The number of entities.
        num_relations: The number of relations, not counting inverses.
        channels: The embedding width.
        num_steps: The number of steps. Zero returns the random initialization.
        rng: Random generator for the initialization, the batches and the negatives.

    Returns:
        Entity embeddings of unit length, shape [num_entities, channels], and the translations of the
        relations and their inverses, shape [2 * num_relations, channels].
    """
    generator = torch.Generator().manual_seed(int(rng.integers(2**63)))
    entities = torch.randn(num_entities, channels, generator=generator).div_(channels**0.5)
    relations = torch.zeros(num_relations, channels, requires_grad=True)
    entity_lr_multiplier = _compute_lr_multipliers(triples[:, ::2].ravel(), num_entities, len(triples))
    relation_lr_multiplier = _compute_lr_multipliers(triples[:, 1], num_relations, len(triples))

    for step in range(num_steps):
        entity_ids, relation_ids = sample_query_batch(triples, num_relations, TRANSE_BATCH_SIZE, rng)
        negative_ids = rng.integers(num_entities, size=NUM_NEGATIVES * len(entity_ids))
        with torch.enable_grad():
            rows = SampledRows(entities, torch.from_numpy(np.append(entity_ids, negative_ids)))
            loss = _compute_margin_loss(rows.vectors, relations, torch.from_numpy(relation_ids))
            grad_rows, grad_relations = torch.autograd.grad(loss, [rows.vectors, relations])
        learning_rate = LEARNING_RATE * (1 - step / num_steps)
        rows.apply_gradient(grad_rows, learning_rate * entity_lr_multiplier[rows.row_ids])
        relations.data.addcmul_(
            grad_relations, relation_lr_multiplier, value=-learning_rate / RELATION_LR_DIVISOR
        )
    return normalize(entities, out=entities), _append_inverses(relations.data)


def _compute_margin_loss(entity_vectors: Tensor, relations: Tensor, relation_ids: Tensor) -> Tensor:
    """Sums the loss over the queries. `entity_vectors` holds the source entities, and then the negatives."""
    channels = entity_vectors.shape[1]
    vectors = normalize(entity_vectors).view(1 + NUM_NEGATIVES, -1, channels)
    translated = vectors[0] + embedding(relation_ids, _append_inverses(relations))  # [num_queries, channels]
    positives = get_answer_vectors(vectors[0])
    negatives = vectors[1:]  # [NUM_NEGATIVES, num_queries, channels]
    positive_distance = (translated - positives).abs().sum(dim=-1)
    negative_distance = (translated - negatives).abs().sum(dim=-1)
    violation = MARGIN + (positive_distance - negative_distance) / channels**0.5
    return violation.relu().sum() / NUM_NEGATIVES


def _append_inverses(relations: Tensor) -> Tensor:
    """Appends the translation of each inverse relation, which is the negated translation."""
    return torch.cat([relations, -relations])


def _compute_lr_multipliers(ids: np.ndarray, num_ids: int, num_triples: int) -> Tensor:
    """Returns a multiplier [num_ids, 1] that damps the rows which a batch samples many times.

    Their gradients add up within a step, so at the full learning rate they would not converge.
    """
    expected_count_per_batch = TRANSE_BATCH_SIZE / num_triples * np.bincount(ids, minlength=num_ids)
    return torch.from_numpy(1 / (1 + expected_count_per_batch)).float()[:, None]
