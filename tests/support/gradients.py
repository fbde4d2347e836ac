"""The gradient of a run's first step, for comparisons between devices and micro-batch sizes."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from oneshot.data import KnowledgeGraph, Vocabulary
from oneshot.engine.builders import build_trainer
from oneshot.engine.families import build_model
from oneshot.engine.run_directory import RunDirectory
from oneshot.engine.settings import Settings
from oneshot.runtime.threads import use_num_threads
from tests.support.operators import NUM_RELATIONS, get_max_error, make_hub_graph

NUM_ISOLATED_ENTITIES = 3


def make_hub_dataset(num_entities: int) -> KnowledgeGraph:
    """Returns a random graph with three splits, a hub, and a few entities that have no triple."""
    triples = make_hub_graph(num_entities - NUM_ISOLATED_ENTITIES, 4 * num_entities)
    triples = np.random.default_rng(0).permutation(triples)
    test, valid, train = np.split(triples, [num_entities // 10, num_entities // 5])
    entities = [f"Q{index}" for index in range(num_entities)]
    relations = [f"P{index}" for index in range(NUM_RELATIONS)]
    return KnowledgeGraph("hub", Vocabulary(entities, relations), train=train, valid=valid, test=test)


def compute_first_gradients(
    graph: KnowledgeGraph, settings: Settings, device: torch.device, run_path: Path
) -> list[Tensor]:
    """Takes one training step on `device`, and returns the gradient of each parameter on the CPU."""
    model = build_model(settings, graph).to(device)
    with use_num_threads(1):  # Each thread would sample its own negatives.
        next(build_trainer(model, graph, settings, RunDirectory(run_path)).train_steps())
    return [parameter.grad.cpu() for parameter in model.parameters()]


def compute_gradient_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    """Returns the largest relative error of any parameter's gradient.

    The denominator is at least 0.1% of the largest norm, since a near-zero gradient is mostly noise.
    """
    min_norm = 1e-3 * max(gradient.norm() for gradient in expected)
    return get_max_error(
        float((gradient - expected_gradient).norm() / max(expected_gradient.norm(), min_norm))
        for gradient, expected_gradient in zip(actual, expected, strict=True)
    )
