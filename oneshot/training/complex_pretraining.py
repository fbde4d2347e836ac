"""Pretraining of the ComplEx embeddings whose score a predictor can take as a candidate feature."""

import time
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from oneshot.data import KnowledgeGraph
from oneshot.models import ComplEx, EmbeddingScoreFeature
from oneshot.models.complex_embedding import multiply_complex
from oneshot.runtime.device import to_device
from oneshot.runtime.seeding import RandomStream, create_rng
from oneshot.training.budget import Budget
from oneshot.training.callback import Callback
from oneshot.training.checkpoint import ArtifactStore
from oneshot.training.loss import compute_sampled_softmax_loss
from oneshot.training.lr_schedule import get_lr_multiplier
from oneshot.training.negative_sampler import NegativeSampler
from oneshot.training.sparse_embedding import SampledRows, get_answer_vectors, sample_query_batch
from oneshot.training.trainer import Trainer

EMBEDDINGS_ARTIFACT = "embeddings"
PARTIAL_CHECKPOINT_ARTIFACT = "unfinished-embeddings"

TRIPLES_PER_STEP = 512
NEGATIVES_PER_STEP = 256  # Shared by all queries of the step.
LEARNING_RATE = 0.4  # The peak learning rate of Adagrad.
INITIAL_STD = 1e-2  # Of the embeddings' random initial values.
ADAGRAD_EPSILON = 1e-12  # The initial sum of squared gradients, which avoids a division by zero.
PRETRAINING_TIME_RATIO = 0.4  # The fraction of a time limit that pretraining may use.
CHECKPOINT_INTERVAL_SECONDS = 300  # Longer than the predictor's, because the tables are large.


class ComplExTrainer:
    """Trains ComplEx with a sampled softmax, N3 regularization and row-wise Adagrad.

    A step reads and updates only the rows that it samples.

    Args:
        graph: Gives the sizes of the tables and the distribution of the negatives.
        hidden_channels: The width of an embedding: the real parts, then the imaginary parts.
        regularization_weight: The weight of the N3 penalty.
        seed: Determines the initial values and all samples.
        device: Where the tables are stored.

    Attributes:
        embeddings: The model, which `train_steps` updates in place.
    """

    def __init__(
        self,
        graph: KnowledgeGraph,
        *,
        hidden_channels: int,
        regularization_weight: float,
        seed: int,
        device: torch.device,
    ) -> None:
        self.num_relations = graph.num_relations
        self.regularization_weight = regularization_weight
        self.seed = seed
        self.device = device
        mean_degree = 2 * len(graph.train) / graph.num_entities
        self.negative_sampler = NegativeSampler(graph, NEGATIVES_PER_STEP, degree_smoothing=mean_degree)

        generator = torch.Generator().manual_seed(seed)
        entity_table = torch.randn(graph.num_entities, hidden_channels, generator=generator)
        relation_table = torch.randn(2 * graph.num_relations, hidden_channels, generator=generator)
        self.embeddings = ComplEx(
            entity_table.mul_(INITIAL_STD).to(device), relation_table.mul_(INITIAL_STD).to(device)
        )
        self._entity_adagrad_sum = torch.full((len(entity_table), 1), ADAGRAD_EPSILON, device=device)
        self._relation_adagrad_sum = torch.full((len(relation_table), 1), ADAGRAD_EPSILON, device=device)
        self._step_and_progress = torch.zeros(2, dtype=torch.float64)

    def state_dict(self) -> dict[str, Tensor]:
        """Returns all tensors that resuming needs, without copying them. The keys are stored in runs."""
        return {
            "step_and_progress": self._step_and_progress,
            "entities": self.embeddings.entity_embeddings,
            "entities/adagrad_sum": self._entity_adagrad_sum,
            "relations": self.embeddings.relation_embeddings,
            "relations/adagrad_sum": self._relation_adagrad_sum,
        }

    def load_state_dict(self, stored: dict[str, Tensor]) -> None:
        """Copies `stored`, a result of `state_dict`, into this trainer."""
        for key, tensor in self.state_dict().items():
            tensor.copy_(stored[key])

    def train_steps(self, triples: np.ndarray, budget: Budget) -> Iterator[float]:
        """Trains on `triples` [num_triples, 3] to the end of `budget`, and yields each step's progress."""
        step = int(self._step_and_progress[0])
        progress = float(self._step_and_progress[1])
        while progress < 1:
            step += 1
            rng = create_rng(self.seed, RandomStream.COMPLEX_PRETRAINING, step)
            self._train_step(triples, rng, LEARNING_RATE * get_lr_multiplier(progress))
            progress = budget.update_progress(step, progress)
            self._step_and_progress = torch.tensor([step, progress], dtype=torch.float64)
            yield progress

    def _train_step(self, triples: np.ndarray, rng: np.random.Generator, learning_rate: float) -> None:
        source_ids, relation_ids = sample_query_batch(triples, self.num_relations, TRIPLES_PER_STEP, rng)
        negative_ids = self.negative_sampler.sample_ids(rng)
        log_weight = to_device(self.negative_sampler.get_log_importance_weights(negative_ids), self.device)
        entity_ids = np.append(source_ids, negative_ids)
        entity_rows = SampledRows(self.embeddings.entity_embeddings, to_device(entity_ids, self.device))
        relation_rows = SampledRows(self.embeddings.relation_embeddings, to_device(relation_ids, self.device))

        with torch.enable_grad():
            sources, negatives = entity_rows.vectors.split([len(source_ids), len(negative_ids)])
            loss = self._compute_loss(sources, relation_rows.vectors, negatives, log_weight)
            entity_gradient, relation_gradient = torch.autograd.grad(
                loss, [entity_rows.vectors, relation_rows.vectors]
            )
        _apply_adagrad(entity_rows, entity_gradient, self._entity_adagrad_sum, learning_rate)
        _apply_adagrad(relation_rows, relation_gradient, self._relation_adagrad_sum, learning_rate)

    def _compute_loss(
        self, sources: Tensor, relations: Tensor, negatives: Tensor, log_weight: Tensor
    ) -> Tensor:
        """Computes the regularized loss, summed over the queries.

        Args:
            sources: The embeddings of the source entities, shape [num_queries, hidden_channels].
            relations: The embeddings of the query relations, shape [num_queries, hidden_channels].
            negatives: The embeddings of the negatives, shape [num_negatives, hidden_channels].
            log_weight: The log importance weights of the negatives, shape [num_negatives].
        """
        queries = multiply_complex(sources, relations)
        positive_scores = (queries * get_answer_vectors(sources)).sum(dim=1)  # [num_queries]
        negative_logits = log_weight.addmm(queries, negatives.T)  # [num_queries, num_negatives]
        ranking_loss = compute_sampled_softmax_loss(positive_scores, negative_logits)
        # Each entity counts twice: as the source of one query, and as the answer of another.
        penalty = 2 * _compute_n3_penalty(sources) + _compute_n3_penalty(relations)
        return ranking_loss + self.regularization_weight * penalty


class ComplExPretraining(Callback):
    """Trains the embeddings of the model's `EmbeddingScoreFeature` before the first step, and freezes them.

    The embeddings train on the visible triples of the first masking round, so they never see a target if
    the `EdgeMasker` has `fixed_mask=True`. They get as many steps as the predictor, and a fraction of the
    time limit. Only the main process trains them.

    Args:
        artifacts: Stores the embeddings, and partial checkpoints while they train.
        hidden_channels: The width of an embedding.
        regularization_weight: The weight of the N3 penalty.
    """

    def __init__(
        self, artifacts: ArtifactStore, *, hidden_channels: int, regularization_weight: float
    ) -> None:
        self.artifacts = artifacts
        self.hidden_channels = hidden_channels
        self.regularization_weight = regularization_weight

    def on_resume(self, trainer: Trainer) -> None:
        # After the first step, a missing artifact is an error: new embeddings would not match the weights.
        if trainer.state.step > 0 or self.artifacts.has_artifact(EMBEDDINGS_ARTIFACT):
            _get_feature(trainer).embeddings = load_complex_embeddings(self.artifacts, trainer.model.device)

    def on_train_start(self, trainer: Trainer) -> None:
        feature = _get_feature(trainer)
        if feature.embeddings is not None:
            return
        trainer.distributed.run_on_main_process(partial(self._pretrain_embeddings, trainer))
        if not trainer.distributed.is_main_process:
            feature.embeddings = load_complex_embeddings(self.artifacts, trainer.model.device)

    def _pretrain_embeddings(self, trainer: Trainer) -> None:
        complex_trainer = ComplExTrainer(
            trainer.edge_masker.graph,
            hidden_channels=self.hidden_channels,
            regularization_weight=self.regularization_weight,
            seed=trainer.options.seed,
            device=trainer.model.device,
        )
        if self.artifacts.has_artifact(PARTIAL_CHECKPOINT_ARTIFACT):
            with self.artifacts.open_artifact(PARTIAL_CHECKPOINT_ARTIFACT) as stored:
                complex_trainer.load_state_dict(stored)
            del stored  # Free this copy of the tables.

        trainer.save_checkpoint()  # From here on, a killed run resumes with its own settings.
        last_checkpoint_time = time.monotonic()
        visible_triples, _ = trainer.edge_masker.split_edges(0)
        for progress in complex_trainer.train_steps(visible_triples, _build_pretraining_budget(trainer)):
            trainer.reporter.count("Training the embeddings, in percent", int(100 * progress), 100)
            stop_requested = trainer.is_interrupted()
            if stop_requested or time.monotonic() - last_checkpoint_time > CHECKPOINT_INTERVAL_SECONDS:
                self.artifacts.save_artifact(PARTIAL_CHECKPOINT_ARTIFACT, complex_trainer.state_dict())
                trainer.save_checkpoint()
                last_checkpoint_time = time.monotonic()
            if stop_requested:
                trainer.raise_interrupt("while training the embeddings")

        embeddings = complex_trainer.embeddings
        _get_feature(trainer).embeddings = embeddings
        tables = {"entities": embeddings.entity_embeddings, "relations": embeddings.relation_embeddings}
        self.artifacts.save_artifact(EMBEDDINGS_ARTIFACT, tables)
        self.artifacts.delete_artifact(PARTIAL_CHECKPOINT_ARTIFACT)
        trainer.save_checkpoint()


def load_complex_embeddings(artifacts: ArtifactStore, device: torch.device) -> ComplEx:
    """Loads the embeddings that `ComplExPretraining` saved in `artifacts` onto `device`."""
    with artifacts.open_artifact(EMBEDDINGS_ARTIFACT) as stored:
        return ComplEx(stored["entities"].to(device), stored["relations"].to(device))


def _get_feature(trainer: Trainer) -> EmbeddingScoreFeature:
    """Returns the feature that holds the embeddings. The model and its average share it."""
    feature = trainer.model.get_feature(EmbeddingScoreFeature)
    if feature is None:
        raise ValueError("ComplExPretraining needs a model with an EmbeddingScoreFeature in model.features.")
    return feature


def _build_pretraining_budget(trainer: Trainer) -> Budget:
    """Returns the budget of the embeddings: the predictor's steps, and a fraction of its time."""
    max_steps = trainer.options.max_steps
    if max_steps == 0:
        max_steps = 1  # A Budget needs at least one step.
    time_limit_minutes = trainer.options.time_limit_minutes
    if time_limit_minutes is not None:
        time_limit_minutes *= PRETRAINING_TIME_RATIO
    return Budget(max_steps, time_limit_minutes, trainer.budget.start_time)


def _apply_adagrad(rows: SampledRows, gradient: Tensor, adagrad_sum: Tensor, learning_rate: float) -> None:
    """Takes an Adagrad step with one accumulator for each row, in `adagrad_sum` [num_rows, 1]."""
    adagrad_sum.index_add_(0, rows.row_ids, gradient.square().mean(dim=1, keepdim=True))
    step_size = adagrad_sum[rows.row_ids].rsqrt_().mul_(learning_rate)
    rows.apply_gradient(gradient, step_size)


def _compute_n3_penalty(vectors: Tensor) -> Tensor:
    """Returns a value with the gradient of sum(|z|^3) over the complex entries z of `vectors`."""
    squared_moduli = vectors.square().unflatten(1, (2, -1)).sum(dim=1)
    # d(x^1.5)/dx = 1.5 sqrt(x), so a detached square root gives the same gradient at half the cost.
    return (squared_moduli * squared_moduli.detach().sqrt()).sum() * 1.5
