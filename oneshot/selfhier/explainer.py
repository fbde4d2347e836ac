"""Explanations that consist of the paths which SelfHier generated."""

import math
from collections import defaultdict

import numpy as np

from oneshot.explain.explainer import MAX_PATHS_PER_ANSWER, Explainer, Hop, PathAttribution, WeightedPath
from oneshot.explain.explanation import PathWeightKind
from oneshot.features import SampledQueries
from oneshot.runtime.device import to_device
from oneshot.selfhier.beam_search import DecodedPaths
from oneshot.selfhier.path_vocabulary import PathVocabulary
from oneshot.selfhier.scorer import PathScorer

MIN_RELATIVE_WEIGHT = 0.02  # Relative to the answer's best path. Paths with less weight are mostly noise.


class GeneratedPathExplainer(Explainer):
    """Explains an answer by its most probable generated paths, weighted by their mean over the strategies."""

    weight_kind = PathWeightKind.GENERATION_PROBABILITY
    scorer: PathScorer

    def attribute_paths(
        self, query: SampledQueries, answer_ids: np.ndarray, is_known: bool
    ) -> list[PathAttribution]:
        """Finds the best generated paths to each answer of one query.

        Args:
            query: One query with its subgraph.
            answer_ids: Global ids of the answers to explain.
            is_known: Whether the explained triples are known facts. A known triple is not listed as a path to
                its own answer.
        """
        scorer = self.scorer
        (encoded,) = scorer.encode_queries(query, to_device(answer_ids, scorer.context.device))
        paths_by_strategy = scorer.decoder.decode_paths(scorer.model, encoded.vocabulary)
        scores = scorer.compute_scores_numpy(query)[0, answer_ids]
        attributions = []
        for answer, score in zip(answer_ids, scores, strict=True):
            weights = _average_path_weights(paths_by_strategy, encoded.vocabulary, answer)
            if is_known:
                direct_hop = (query.entity[0], query.relation[0], answer)
                weights.pop((direct_hop,), None)
            attributions.append(PathAttribution(float(score), _select_top_paths(weights)))
        return attributions


def _average_path_weights(
    paths_by_strategy: list[DecodedPaths], vocabulary: PathVocabulary, answer: np.ndarray
) -> dict[tuple[Hop, ...], float]:
    """Returns the mean weight of each path to `answer`. A strategy that missed a path contributes zero."""
    weights: dict[tuple[Hop, ...], float] = defaultdict(float)
    for decoded in paths_by_strategy:
        for _, log_weight, hops in decoded.iter_paths_to(vocabulary, 0, answer):
            path = tuple(map(tuple, hops.tolist()))
            weights[path] += math.exp(log_weight) / len(paths_by_strategy)
    return weights


def _select_top_paths(weights: dict[tuple[Hop, ...], float]) -> list[WeightedPath]:
    """Returns the paths with the largest weights, without those below `MIN_RELATIVE_WEIGHT`."""
    top_paths = sorted(weights, key=weights.__getitem__, reverse=True)[:MAX_PATHS_PER_ANSWER]
    min_weight = MIN_RELATIVE_WEIGHT * max(weights.values(), default=0.0)
    return [WeightedPath(weights[path], list(path)) for path in top_paths if weights[path] >= min_weight]
