"""The derived defaults that all model families share. `config_loader.choose_settings` applies them."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from oneshot.data import KnowledgeGraph
from oneshot.data.queries import to_queries
from oneshot.engine.builders import build_context
from oneshot.engine.settings import Settings
from oneshot.features import GraphContext
from oneshot.ops.ppr_push import LocalPushSolver
from oneshot.runtime.chunking import split_array

# Above this subgraph size, more steps are worth more than less noisy gradients.
SMALL_BATCH_MIN_NODES = 50_000
SMALL_BATCH_SIZE = 16

# On a GPU, the batch grows by a power of two, with about one unit for each of this many training triples.
TRIPLES_PER_BATCH_SCALE = 10_000
MAX_BATCH_SCALE = 8

DEFAULT_EPOCHS = 4
MIN_DEFAULT_EPOCHS = 1 / 6
MIN_DEFAULT_STEPS = 3000
MAX_DEFAULT_STEPS = 20_000
MAX_HOURS = 6.0

FOCUS = 50.0  # The type-affinity weight that is compared with plain PPR.
FOCUS_MIN_COVERAGE_GAIN = 0.03
# The number of sampled queries times the number of triples, which takes a second or two.
FOCUS_SAMPLING_BUDGET = 200_000_000
FOCUS_MIN_QUERIES = 16
FOCUS_MAX_QUERIES = 512
FOCUS_CHUNK_SIZE = 32


def derive_training_defaults(graph: KnowledgeGraph, settings: Settings) -> dict[str, Any]:
    """Returns the defaults of `early_stop` and `batch_size`, given the subgraph size and any budget."""
    defaults: dict[str, Any] = {"early_stop": settings.steps is None}
    if settings.get_subgraph_size(graph.num_entities) > SMALL_BATCH_MIN_NODES:
        defaults["batch_size"] = SMALL_BATCH_SIZE
    return defaults


def choose_default_budget(graph: KnowledgeGraph, batch_size: int) -> dict[str, Any]:
    """Returns `steps` and `max_hours` for a run that was given neither `minutes` nor `steps`.

    The budget is four epochs, clamped to a range that takes minutes, but at least a sixth of an epoch.
    """
    steps_per_epoch = 2 * len(graph.train) / batch_size  # Each triple gives a tail query and a head query.
    steps = np.clip(DEFAULT_EPOCHS * steps_per_epoch, MIN_DEFAULT_STEPS, MAX_DEFAULT_STEPS)
    return {"steps": int(max(steps, MIN_DEFAULT_EPOCHS * steps_per_epoch)), "max_hours": MAX_HOURS}


def scale_batch_for_gpu(graph: KnowledgeGraph, settings: Settings) -> Settings:
    """Enlarges the default batch, because a GPU spends a step of 32 queries waiting for kernel launches.

    The learning rate grows with the square root of the batch size, and a budget in steps keeps its number of
    queries. A small graph keeps a small batch, since it would otherwise get too few steps. Large subgraphs
    fill a GPU already.
    """
    if settings.get_subgraph_size(graph.num_entities) > SMALL_BATCH_MIN_NODES:
        return settings
    max_scale = int(np.clip(len(graph.train) // TRIPLES_PER_BATCH_SCALE, 1, MAX_BATCH_SCALE))
    scale = 2 ** (max_scale.bit_length() - 1)
    return replace(
        settings,
        batch_size=scale * settings.batch_size,
        learning_rate=math.sqrt(scale) * settings.learning_rate,
        steps=None if settings.steps is None else settings.steps // scale,
    )


def choose_focus(graph: KnowledgeGraph, settings: Settings) -> float:
    """Returns `FOCUS` if it puts clearly more validation answers into their subgraphs, and otherwise 0.

    A small gain is not enough, because the favored entities displace others that lie on useful paths.
    """
    context = build_context(graph, graph.train, settings, cache=True)
    num_queries = FOCUS_MAX_QUERIES
    if not isinstance(context.sampler.solver, LocalPushSolver):  # The other solvers visit every triple.
        num_queries = min(max(FOCUS_SAMPLING_BUDGET // len(graph.train), FOCUS_MIN_QUERIES), num_queries)
    validation_queries = to_queries(graph.valid, graph.num_relations)
    queries = np.random.default_rng(0).permutation(validation_queries)[:num_queries]
    plain_coverage = _compute_answer_coverage(context.replace(type_affinity_weight=0.0), queries)
    focused_coverage = _compute_answer_coverage(context.replace(type_affinity_weight=FOCUS), queries)
    return FOCUS if focused_coverage >= plain_coverage + FOCUS_MIN_COVERAGE_GAIN else 0.0


def _compute_answer_coverage(context: GraphContext, queries: np.ndarray) -> float:
    """Computes the fraction of `queries` [num_queries, 3] whose answer is in their subgraph."""
    in_subgraph = []
    for chunk in split_array(queries, max_size=FOCUS_CHUNK_SIZE):
        entity, relation, answers = chunk.T
        subgraphs = context.sample_subgraphs(entity, relation).subgraphs
        in_subgraph += [answer in subgraph.n_id for answer, subgraph in zip(answers, subgraphs, strict=True)]
    return float(np.mean(in_subgraph))
