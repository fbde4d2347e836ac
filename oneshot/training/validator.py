"""Validation during training: its schedule, the size of its sample, and the ranking itself."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from oneshot.data import KnowledgeGraph
from oneshot.evaluation import Metrics, RankingTask, rank_answers, summarize_ranks
from oneshot.features import GraphContext
from oneshot.models import Predictor, Scorer
from oneshot.runtime.distributed import SINGLE_PROCESS, DistributedContext
from oneshot.training.edge_masking import ContextFactory

NUM_VALIDATIONS = 8  # Evenly spaced over the budget.
FIRST_VALIDATION_STEP = 250  # A long run also validates at this step and at its doublings, at the start.
DOUBLING_PHASE_PROGRESS = 0.75 / NUM_VALIDATIONS  # The doublings end well before the first regular one.

# Training queries for each triple in the sample. This keeps validation to about a twentieth of the time.
TRAINING_QUERIES_PER_TRIPLE = 20 * NUM_VALIDATIONS
ENTITIES_PER_QUERY_COST = 200_000  # Scoring this many entities costs about as much as one training query.
MIN_TRIPLES = 100  # A smaller sample gives a very noisy MRR.
MIN_TRIPLES_WITH_TIME_BUDGET = 16  # Lower, so that validation cannot use up a short time budget.
MAX_TRIPLES = 3000


def should_validate(step: int, previous_progress: float, progress: float) -> bool:
    """Returns whether to validate after `step` steps, the last of which raised the progress to `progress`."""
    if progress < DOUBLING_PHASE_PROGRESS:
        multiple, remainder = divmod(step, FIRST_VALIDATION_STEP)
        return remainder == 0 and multiple.bit_count() == 1
    return int(progress * NUM_VALIDATIONS) > int(previous_progress * NUM_VALIDATIONS)


class Validator:
    """Ranks a fixed sample of the validation triples. It never reads the test split, not even as a filter.

    Its indexes are built on first use, so that training on a large graph starts sooner.

    Args:
        graph: The graph with the training and validation splits.
        build_context: Builds the message-passing graph from the training triples.
        build_scorer: Builds the scorer of a model on a message-passing graph.
        relative_cost: The ratio of the model's scoring time to its training time, where a plain GNN has 1.
        distributed: The processes that share the ranking.
    """

    def __init__(
        self,
        graph: KnowledgeGraph,
        build_context: ContextFactory,
        build_scorer: Callable[[Predictor, GraphContext], Scorer],
        *,
        relative_cost: float = 1.0,
        distributed: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        self.graph = graph
        self.build_context = build_context
        self.build_scorer = build_scorer
        self.relative_cost = relative_cost
        self.distributed = distributed

    @cached_property
    def context(self) -> GraphContext:
        """The message-passing graph of all training triples."""
        return self.build_context(self.graph.train)

    def build_indexes(self, model: Predictor) -> None:
        """Builds the indexes now, so that the time of the next evaluation does not include them."""
        for name in ("context", "_task", "_triple_order"):
            getattr(self, name)
        model.build_indexes(self.context)

    def estimate_sample_size(self, num_training_queries: float, is_time_budgeted: bool) -> int:
        """Returns how many triples each validation can rank at a small fraction of the training time.

        Args:
            num_training_queries: The expected number of training queries in the whole run.
            is_time_budgeted: Whether the budget is a time and not a number of steps.
        """
        num_queries = num_training_queries / self.relative_cost
        if not self.graph.negatives:  # Each answer is ranked against all entities.
            num_queries /= max(self.graph.num_entities / ENTITIES_PER_QUERY_COST, 1)
        min_triples = MIN_TRIPLES_WITH_TIME_BUDGET if is_time_budgeted else MIN_TRIPLES
        return int(np.clip(num_queries / TRAINING_QUERIES_PER_TRIPLE, min_triples, MAX_TRIPLES))

    def evaluate_model(self, model: Predictor, num_triples: int) -> Metrics:
        """Ranks the heads and tails of `num_triples` validation triples, the same ones in every call."""
        return self.evaluate_scorer(self.build_scorer(model, self.context), num_triples)

    def evaluate_scorer(self, scorer: Scorer, num_triples: int) -> Metrics:
        """Like `evaluate_model`, for a `scorer` that the caller has built on `context`."""
        rows = self._task.get_rows(self._triple_order[:num_triples])
        result = rank_answers(scorer, self._task, rows, distributed=self.distributed)
        return summarize_ranks(result, self._task, rows)

    @cached_property
    def _task(self) -> RankingTask:
        return RankingTask(self.graph, "valid", filter_splits=("train", "valid"))

    @cached_property
    def _triple_order(self) -> np.ndarray:
        # The seed is fixed, so that runs with different seeds are compared on the same triples.
        return np.random.default_rng(0).permutation(len(self.graph.valid))
