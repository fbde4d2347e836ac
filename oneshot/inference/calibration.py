"""Calibration: a monotonic map from scores to probabilities, fitted to validation queries."""

import math
import time
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import expit

from oneshot.data import KnowledgeGraph
from oneshot.data.queries import AnswerIndex
from oneshot.models import Scorer
from oneshot.ops.counts import compute_degrees
from oneshot.runtime.allocator import retain_freed_memory
from oneshot.runtime.chunking import split_array

# The knots of the piecewise-linear functions, in log-odds. Stored weights depend on them.
KNOTS = np.array([-40.0, -12, -8, -5, -2.5, 0, 2.5, 12])
NUM_SLOPES = 2 * (len(KNOTS) - 1)
NUM_OFFSET_WEIGHTS = 3
BLEND_MIDPOINT = 5  # With this many known answers, both functions have equal weight.
MIN_COMPLEMENT_MASS = 1e-6  # Keeps the log-odds finite for an answer that has all the softmax mass.

MIN_SLOPE = 0.01  # Keeps the functions increasing, so that probabilities are ordered like scores.
L2_WEIGHT = 3.0  # Regularizes the weights towards the plain softmax, which matters if there are few queries.

# A query's best negatives are all used, and the same number of samples represent the remaining ones.
NUM_TOP_NEGATIVES = 100
# Users read only the first answers of a query, so the others get a lower sample weight.
NUM_FULL_WEIGHT_ANSWERS = 20
LOW_RANK_WEIGHT = 0.1

MIN_CALIBRATION_QUERIES = 256
MAX_CALIBRATION_QUERIES = 2000
# Each query scores every entity. On a large graph this limit takes precedence, down to one minimal batch.
MAX_TOTAL_SCORES = 200e6
# The deadline is checked after each batch of queries.
TARGET_NUM_BATCHES = 7
MIN_BATCH_SIZE = 32


@dataclass(frozen=True)
class Calibration:
    """A logistic model of whether an answer is a missing fact, given that its query has a missing fact.

    Let z be the log-odds of the answer's softmax probability among the entities that are not known answers,
    n the number of known answers, and b = n / (n + `BLEND_MIDPOINT`). Then

        probability = sigmoid((1 - b) * f(z) + b * g(z) + w1 * b + w2 * log(1 + n) + w3),

    where f and g are increasing piecewise-linear functions with `KNOTS`, and f(0) = g(0) = 0.

    Attributes:
        weights: The slopes of f, the slopes of g, and w1, w2 and w3. The default gives the plain softmax.
    """

    weights: tuple[float, ...] = (1.0,) * NUM_SLOPES + (0.0,) * NUM_OFFSET_WEIGHTS

    def compute_probabilities(
        self, scores: np.ndarray, known_mask: np.ndarray, answer_ids: np.ndarray
    ) -> np.ndarray:
        """Computes the probabilities of some answers to one query. A known answer gets 1.

        Args:
            scores: The score of each entity, shape [num_entities].
            known_mask: Whether each entity is a known answer, shape [num_entities].
            answer_ids: The entity ids, shape [num_answers].

        Returns:
            The probabilities, shape [num_answers].
        """
        if known_mask.all():
            return np.ones(len(answer_ids))
        features = _compute_features(scores[answer_ids], scores[~known_mask], int(known_mask.sum()))
        return np.where(known_mask[answer_ids], 1.0, expit(features @ self.weights))


def fit_calibration(
    scorer: Scorer,
    graph: KnowledgeGraph,
    num_queries: int = MIN_CALIBRATION_QUERIES,
    deadline: float | None = None,
) -> Calibration:
    """Fits a calibration to a fixed random sample of validation queries. It never reads the test split.

    Args:
        scorer: The model, on the training triples alone.
        graph: The graph that provides the validation split.
        num_queries: The requested number of distinct queries. It is clipped to limits that depend on the
            number of entities.
        deadline: A `time.monotonic()` value after which no further batch of queries is scored.
    """
    context = scorer.context
    max_queries = int(np.clip(MAX_TOTAL_SCORES / graph.num_entities, MIN_BATCH_SIZE, MAX_CALIBRATION_QUERIES))
    num_queries = min(max(num_queries, MIN_CALIBRATION_QUERIES), max_queries)
    batch_size = int(np.clip(max_queries / TARGET_NUM_BATCHES, MIN_BATCH_SIZE, MIN_CALIBRATION_QUERIES))

    valid_index = AnswerIndex.from_triples(graph.num_relations, graph.valid)
    rng = np.random.default_rng(0)
    queries = rng.permutation(valid_index.unique_queries.T)[:num_queries]  # [num_queries, 2]
    # An entity that occurs only in the test split must not affect the fit.
    entity_mask = context.degree + compute_degrees(graph.valid, graph.num_entities) > 0

    def sample_chunk(batch_queries: np.ndarray, chunk: slice) -> list[np.ndarray]:
        entity, relation = batch_queries[chunk].T.copy()
        scores = scorer.compute_scores_numpy(context.sample_subgraphs(entity, relation))
        known_answers = context.answer_index.get_answers(entity, relation)
        valid_answers = valid_index.get_answers(entity, relation)
        return [
            build_calibration_samples(query_scores, known_ids, positive_ids, entity_mask)
            for query_scores, known_ids, positive_ids in zip(
                scores, known_answers, valid_answers, strict=True
            )
        ]

    samples: list[np.ndarray] = []
    with retain_freed_memory():
        for batch_queries in split_array(queries, max_size=batch_size):
            chunks = context.chunk_runner.map_chunks(partial(sample_chunk, batch_queries), len(batch_queries))
            for chunk_samples in chunks:
                samples += chunk_samples
            if deadline and time.monotonic() > deadline:
                break
    return fit_calibration_to_samples(np.concatenate(samples))


def build_calibration_samples(
    scores: np.ndarray, known_ids: np.ndarray, positive_ids: np.ndarray, entity_mask: np.ndarray
) -> np.ndarray:
    """Builds the training samples of one query: all its positives, and a stratified sample of its negatives.

    Args:
        scores: The score of each entity, shape [num_entities].
        known_ids: The query's answers in the training graph. They are neither positives nor negatives.
        positive_ids: The query's held-out answers.
        entity_mask: The entities that may be negatives, shape [num_entities].

    Returns:
        Rows of features, followed by the label and the sample weight, shape [num_samples, num_weights + 2].
    """
    candidate_mask = entity_mask.copy()
    candidate_mask[known_ids] = False
    candidate_scores = scores[candidate_mask]
    candidate_mask[positive_ids] = False
    negative_scores = np.sort(scores[candidate_mask])[::-1]

    # Each top negative is its own stratum. Later strata grow geometrically, and use their median score.
    num_negatives = len(negative_scores)
    geometric_bounds = np.geomspace(
        NUM_TOP_NEGATIVES, max(num_negatives, NUM_TOP_NEGATIVES), NUM_TOP_NEGATIVES, dtype=np.int64
    )
    bounds = np.union1d(np.arange(NUM_TOP_NEGATIVES), geometric_bounds)
    bounds = np.append(bounds[bounds < num_negatives], num_negatives)  # [num_strata + 1]
    stratum_scores = negative_scores.take((bounds[:-1] + bounds[1:]) // 2)

    sample_scores = np.append(scores[positive_ids], stratum_scores)
    labels = np.arange(len(sample_scores)) < len(positive_ids)
    sample_weights = np.append(np.ones(len(positive_ids)), np.diff(bounds))
    min_full_weight_score = np.sort(sample_scores)[-NUM_FULL_WEIGHT_ANSWERS:][0]
    sample_weights[sample_scores < min_full_weight_score] *= LOW_RANK_WEIGHT
    features = _compute_features(sample_scores, candidate_scores, len(known_ids))
    return np.column_stack([features, labels, sample_weights])


def fit_calibration_to_samples(samples: np.ndarray) -> Calibration:
    """Fits the weights by regularized maximum likelihood to rows from `build_calibration_samples`."""
    from scipy.optimize import minimize

    features = np.ascontiguousarray(samples[:, :-2])
    labels = samples[:, -2]
    sample_weights = samples[:, -1]
    softmax_weights = np.array(Calibration.weights)

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = features @ weights
        deviation = weights - softmax_weights
        cross_entropy = np.logaddexp(0, logits) - labels * logits
        loss = sample_weights @ cross_entropy + L2_WEIGHT * deviation @ deviation
        gradient = (sample_weights * (expit(logits) - labels)) @ features + 2 * L2_WEIGHT * deviation
        return loss, gradient

    bounds = [(MIN_SLOPE, math.inf)] * NUM_SLOPES + [(-math.inf, math.inf)] * NUM_OFFSET_WEIGHTS
    result = minimize(compute_loss_and_gradient, softmax_weights, jac=True, bounds=bounds, method="L-BFGS-B")
    return Calibration(tuple(result.x.tolist()))


def _compute_features(answer_scores: np.ndarray, candidate_scores: np.ndarray, num_known: int) -> np.ndarray:
    """Computes the inputs of the logistic model.

    Args:
        answer_scores: Some of the `candidate_scores`, shape [num_answers].
        candidate_scores: All scores over which the softmax is taken.
        num_known: The number of known answers of the query.

    Returns:
        The features, shape [num_answers, num_weights].
    """
    max_score = candidate_scores.max()
    shifted_scores = np.minimum(answer_scores - max_score, 0).astype(np.float64)
    complement_mass = np.exp(candidate_scores - max_score).sum(dtype=np.float64) - np.exp(shifted_scores)
    log_odds = shifted_scores - np.log(np.maximum(complement_mass, MIN_COMPLEMENT_MASS))
    # The signed length of the interval from 0 to the log-odds within each segment, [num_answers, segments].
    segment_lengths = log_odds[:, None].clip(KNOTS[:-1], KNOTS[1:]) - np.clip(0, KNOTS[:-1], KNOTS[1:])
    blend = num_known / (num_known + BLEND_MIDPOINT)
    offset_features = np.tile([blend, np.log1p(num_known), 1], (len(answer_scores), 1))
    return np.hstack([segment_lengths * (1 - blend), segment_lengths * blend, offset_features])
