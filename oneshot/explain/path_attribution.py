"""Attributing the score of a GNN to paths, by edge saliency and edge ablation."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from oneshot.data.queries import to_forward_triple
from oneshot.explain.explainer import MAX_PATHS_PER_ANSWER, Explainer, Hop, PathAttribution, WeightedPath
from oneshot.explain.explanation import PathWeightKind
from oneshot.features import QueryBatch, SampledQueries, repeat_query_on_subgraphs
from oneshot.models import Predictor
from oneshot.models.micro_batch import get_micro_batch_size
from oneshot.ops.hop_layout import HopLayout
from oneshot.ops.subgraph import Subgraph, SubgraphBatch
from oneshot.runtime.device import to_device

MAX_CANDIDATE_PATHS = 24  # Per answer. Each distinct triple on them costs one forward pass.
# These bound the best-first search for candidate paths.
MAX_BRANCHING_FACTOR = 24
MAX_SEARCH_STEPS = 5000
SALIENCY_EPS = 1e-6  # Gives an edge with a zero gradient a finite cost.
MIN_PATH_WEIGHT = 0.01  # Scores are log-odds, so this is a change of 1% in the odds.
ROOT_NODE = 0  # The local id of the source entity in the layout of a single subgraph.

Triple = tuple[int, int, int]


class EdgeAblationExplainer(Explainer):
    """Explains the score of a message-passing model by paths of the query's subgraph.

    The gradient of the score with respect to each edge selects candidate paths. The normalization layers
    hide much of an edge's effect from the gradient, so each triple on a candidate path is then deleted in
    turn and the model is run again. A path's weight is the smallest score drop among its triples.
    """

    weight_kind = PathWeightKind.SCORE_DROP

    def attribute_paths(
        self, query: SampledQueries, answer_ids: np.ndarray, is_known: bool
    ) -> list[PathAttribution]:
        model = self.scorer.model
        context = self.scorer.context
        (subgraph,) = query.subgraphs
        scored_ids = np.union1d(subgraph.n_id, answer_ids)  # [num_candidates]
        answer_columns = scored_ids.searchsorted(answer_ids)  # [num_answers]
        candidate_ids = to_device(scored_ids, context.device)
        batch = model.build_batch(context, query, candidate_ids)
        candidate_embeddings = self.scorer.embed_candidates(candidate_ids)

        saliencies = _compute_edge_saliencies(model, batch, candidate_embeddings, answer_columns)
        candidate_paths = [
            list(islice(_iter_salient_paths(batch.layout, edge_saliency, answer), MAX_CANDIDATE_PATHS))
            for answer, edge_saliency in zip(answer_ids, saliencies, strict=True)
        ]
        distinct_hops = {hop for paths in candidate_paths for hops in paths for hop in hops}
        triple_by_hop = {hop: to_forward_triple(hop, context.num_relations) for hop in distinct_hops}
        deleted_triples = sorted(set(triple_by_hop.values()))
        ablations = _SubgraphAblations(subgraph, context.get_subgraph_triples(subgraph), deleted_triples)

        @torch.no_grad()
        def score_chunk(chunk: slice) -> np.ndarray:
            subgraphs = [ablations.build_subgraph(index) for index in range(chunk.start, chunk.stop)]
            subgraph_batch = SubgraphBatch.from_list(subgraphs).to(context.device)
            ablated_batch = repeat_query_on_subgraphs(batch, context, subgraph_batch, candidate_ids)
            scores = model(ablated_batch, candidate_embeddings)  # [chunk_size, num_candidates]
            scores = self.scorer.apply_type_constraints(scores, query.relation, candidate_ids)
            return scores.cpu().numpy()[:, answer_columns]

        max_size = get_micro_batch_size(model, context, len(scored_ids))
        score_chunks = context.chunk_runner.map_chunks(score_chunk, len(ablations), max_size=max_size)
        full_scores, edgeless_scores, *ablated_scores = np.concatenate(score_chunks)  # Each [num_answers].
        score_drops = {
            triple: full_scores - scores
            for triple, scores in zip(deleted_triples, ablated_scores, strict=True)
        }

        attributions = []
        for index, paths in enumerate(candidate_paths):
            weighted_paths = [
                WeightedPath(min(float(score_drops[triple_by_hop[hop]][index]) for hop in hops), hops)
                for hops in paths
            ]
            attributions.append(
                PathAttribution(
                    score=float(full_scores[index]),
                    paths=_select_best_paths(weighted_paths),
                    edgeless_score=float(edgeless_scores[index]),
                )
            )
        return attributions


class _SubgraphAblations:
    """The variants of a subgraph: index 0 is unchanged, 1 has no edges, and 2 + i lacks deleted triple i.

    Args:
        subgraph: The original subgraph.
        triples: Its edges as global head, relation and tail ids, shape [num_edges, 3].
        deleted_triples: The triples to delete, one at a time.
    """

    def __init__(self, subgraph: Subgraph, triples: np.ndarray, deleted_triples: list[Triple]) -> None:
        self._subgraph = subgraph
        self._heads, self._relations, self._tails = np.ascontiguousarray(triples.T)
        self._deleted_triples = deleted_triples

    def __len__(self) -> int:
        return 2 + len(self._deleted_triples)

    def build_subgraph(self, index: int) -> Subgraph:
        if index == 0:
            return self._subgraph
        if index == 1:
            edge_mask = np.zeros(len(self._heads), dtype=bool)
        else:
            head, relation, tail = self._deleted_triples[index - 2]
            edge_mask = (self._heads != head) | (self._relations != relation) | (self._tails != tail)
        edge_index = self._subgraph.edge_index.compress(edge_mask, axis=1)
        return replace(self._subgraph, edge_index=edge_index, e_id=self._subgraph.e_id[edge_mask])


def _select_best_paths(paths: list[WeightedPath]) -> list[WeightedPath]:
    """Returns the paths with the largest weights of at least `MIN_PATH_WEIGHT`, best first."""
    relevant_paths = [path for path in paths if path.weight >= MIN_PATH_WEIGHT]
    return sorted(relevant_paths, key=lambda path: -path.weight)[:MAX_PATHS_PER_ANSWER]


def _compute_edge_saliencies(
    model: Predictor, batch: QueryBatch, candidate_embeddings: Tensor, answer_columns: np.ndarray
) -> list[np.ndarray]:
    """Computes the absolute gradient of each answer's score with respect to a weight on each edge.

    Args:
        model: The predictor.
        batch: A single query.
        candidate_embeddings: The result of `model.embed_candidates`.
        answer_columns: The index of each answer among the candidates, shape [num_answers].

    Returns:
        For each answer, the saliency of each edge of the last layer, shape [num_edges].
    """
    layout = batch.layout
    # Each layer's edges are a prefix of the last layer's, so all layers share one weight per edge.
    edge_weight = torch.ones(len(layout.layers[-1].source), device=model.device, requires_grad=True)
    saliencies = []
    with torch.enable_grad():
        layers = [replace(edges, weight=edge_weight[: len(edges.source)]) for edges in layout.layers]
        weighted_batch = replace(batch, layout=replace(layout, layers=layers))
        scores = model(weighted_batch, candidate_embeddings)[0]  # [num_candidates]
        for column in answer_columns:
            (gradient,) = torch.autograd.grad(scores[column], edge_weight, retain_graph=True)
            saliencies.append(gradient.abs())
    return [saliency.cpu().numpy() for saliency in saliencies]


def _iter_salient_paths(layout: HopLayout, edge_saliency: np.ndarray, answer: int) -> Iterator[list[Hop]]:
    """Yields simple paths from the source entity to an answer, most probable first.

    A path's probability is that of a random walk which starts at the answer and follows incoming edges
    backwards, choosing each in proportion to its saliency. No path has more hops than the model has layers.

    Args:
        layout: The layout of a single subgraph.
        edge_saliency: The saliency of each edge of the last layer, shape [num_edges].
        answer: The global id of the answer. It has no paths if it is the root or outside the layout.
    """
    edges = layout.layers[-1]
    max_hops = len(layout.layers)
    n_id = layout.n_id.cpu().numpy()
    source = edges.source.cpu().numpy()
    target = edges.target.cpu().numpy()
    relation = edges.relation.cpu().numpy()
    # Local node ids are sorted by their distance from the root.
    num_nodes_by_distance = [1, *(layer.num_targets for layer in layout.layers)]
    source_distance = np.searchsorted(num_nodes_by_distance, source, side="right")

    # A CSR index of each node's incoming edges, by descending saliency and without self-loops.
    edge_order = np.lexsort((-edge_saliency, target))
    edge_order = edge_order[(source != target)[edge_order]]
    indptr = target[edge_order].searchsorted(np.arange(len(n_id) + 1))

    # An entry holds a partial path's negative log probability, its first node, and its edges to the answer.
    heap: list[tuple[float, int, tuple[int, ...]]] = [
        (0.0, int(node), ()) for node in np.flatnonzero(n_id == answer) if node != ROOT_NODE
    ]
    for _ in range(MAX_SEARCH_STEPS):
        if not heap:
            return
        cost, node, path_edges = heapq.heappop(heap)
        if node == ROOT_NODE:
            yield [
                (int(n_id[source[edge]]), int(relation[edge]), int(n_id[target[edge]])) for edge in path_edges
            ]
            continue
        incoming_edges = edge_order[indptr[node] : indptr[node + 1]]
        total_saliency = float(edge_saliency[incoming_edges].sum()) + SALIENCY_EPS * len(incoming_edges)
        can_reach_root = source_distance[incoming_edges] + len(path_edges) < max_hops
        for edge in incoming_edges[can_reach_root][:MAX_BRANCHING_FACTOR]:
            if any(source[edge] == target[path_edge] for path_edge in path_edges):
                continue
            probability = (edge_saliency[edge] + SALIENCY_EPS) / total_saliency
            heapq.heappush(heap, (cost - math.log(probability), source[edge], (edge, *path_edges)))
