"""Translation of `Settings` into the objects of the lower layers that all model families share."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from oneshot.data import KnowledgeGraph
from oneshot.data.queries import to_directed_relation
from oneshot.engine.families import build_scorer, get_model_family
from oneshot.engine.run_directory import RunDirectory
from oneshot.engine.settings import Settings
from oneshot.features import GraphContext
from oneshot.models import Predictor
from oneshot.progress import Reporter
from oneshot.runtime.device import CPU
from oneshot.runtime.distributed import SINGLE_PROCESS, DistributedContext
from oneshot.training import Callback, EdgeMasker, Trainer, TrainerOptions, Validator


def build_context(
    graph: KnowledgeGraph,
    triples: np.ndarray,
    settings: Settings,
    device: torch.device = CPU,
    cache: bool = False,
) -> GraphContext:
    """Builds the message-passing graph and its subgraph sampler.

    Args:
        graph: Gives the entities, the relations and the entity types.
        triples: The triples that the model may see, shape [num_triples, 3].
        settings: Gives the options of the sampler.
        device: The device of the context's tensors.
        cache: Whether later commands will use the same triples, so that their indexes are worth storing.
    """
    # The node ratio and the edge ratio of each query relation. NaN selects the sampler's own ratio.
    relation_ratios = np.full((2 * graph.num_relations, 2), np.nan)
    for relation_name, ratios_by_side in settings.relation_ratios.items():
        relation = graph.vocabulary.relation_id(relation_name)
        for side, ratios in ratios_by_side.items():
            relation_ratios[to_directed_relation(relation, side == "head", graph.num_relations)] = ratios
    return GraphContext(
        triples,
        graph.num_entities,
        graph.num_relations,
        type_affinity_weight=settings.focus,
        entity_types=graph.entity_types,
        relation_ratios=relation_ratios,
        device=device,
        cache=cache,
        **settings.sampler_options,
    )


def adapt_settings(settings: Settings, training_graph: KnowledgeGraph, num_triples: int) -> Settings:
    """Returns the settings for inference over `num_triples` triples, which may be those of another graph.

    A derived `edge_ratio` represents a number of edges, so it is rescaled to keep that number. A run does not
    record which settings were derived, so this function derives the value again and compares it.
    """
    derived_defaults = get_model_family(settings.model).derive_defaults(training_graph, settings)
    if settings.edge_ratio == 1 or settings.edge_ratio != derived_defaults.get("edge_ratio"):
        return settings
    max_edges = settings.edge_ratio * len(training_graph.train)
    return replace(settings, edge_ratio=max_edges / max(num_triples, max_edges))


def build_edge_masker(graph: KnowledgeGraph, settings: Settings, device: torch.device = CPU) -> EdgeMasker:
    """Builds the source of training queries, whose contexts are on `device`."""
    return EdgeMasker(
        graph,
        partial(build_context, graph, settings=settings, device=device),
        batch_size=settings.batch_size,
        mask_ratio=settings.hidden_share,
        relation_exponent=settings.relation_exponent,
        cold_start_ratio=settings.cut_off,
        cold_start_answers=settings.cut_off_answers,
        fixed_mask=settings.embedding_width > 0,
        match_validation=settings.match_validation,
        prefetch=device != CPU,
        seed=settings.seed,
    )


def build_validator(
    graph: KnowledgeGraph,
    settings: Settings,
    device: torch.device = CPU,
    distributed: DistributedContext = SINGLE_PROCESS,
) -> Validator:
    """Builds the validator for a model of the family `settings.model` on `device`."""
    cost = get_model_family(settings.model).estimate_cost(settings, graph)
    return Validator(
        graph,
        build_context=partial(build_context, graph, settings=settings, device=device, cache=True),
        build_scorer=lambda model, context: build_scorer(model, settings, context),
        relative_cost=cost.validation_cost_factor,
        distributed=distributed,
    )


def build_trainer(
    model: Predictor,
    graph: KnowledgeGraph,
    settings: Settings,
    run_directory: RunDirectory,
    *,
    reporter: Reporter | None = None,
    distributed: DistributedContext = SINGLE_PROCESS,
    extra_callbacks: Sequence[Callback] = (),
) -> Trainer:
    """Builds the trainer of a run. Nothing is written until `Trainer.fit`.

    Args:
        model: The result of `build_model` for `settings`, already on its device.
        graph: The graph to train on.
        settings: The settings of the run.
        run_directory: Receives the checkpoints and the artifacts.
        reporter: Receives the progress.
        distributed: The processes that share the job.
        extra_callbacks: Callbacks that run after those of the model family.
    """
    family = get_model_family(settings.model)
    options = TrainerOptions(
        learning_rate=settings.learning_rate,
        weight_decay=settings.weight_decay,
        seed=settings.seed,
        allow_tf32=settings.precision == "mixed",
        max_steps=settings.steps,
        time_limit_minutes=settings.time_limit,
        early_stop=settings.early_stop,
    )
    return Trainer(
        model,
        loss=family.build_loss(model, settings, graph),
        edge_masker=build_edge_masker(graph, settings, model.device),
        validator=build_validator(graph, settings, model.device, distributed),
        checkpointer=run_directory,
        options=options,
        callbacks=[*family.build_callbacks(model, settings, graph, run_directory), *extra_callbacks],
        reporter=reporter,
        distributed=distributed,
    )
