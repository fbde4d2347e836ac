"""Self-verification: finding the missing triples that SelfHier relies on to reach the training answers."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from oneshot.data import KnowledgeGraph
from oneshot.data.queries import AnswerIndex, to_forward_triples
from oneshot.features import GraphContext
from oneshot.progress import ProgressCounter
from oneshot.runtime.chunking import split_array
from oneshot.selfhier.beam_search import DecodedPaths
from oneshot.selfhier.model import SelfHier
from oneshot.selfhier.path_vocabulary import PathVocabulary
from oneshot.selfhier.proposals import Proposals
from oneshot.selfhier.scorer import PathScorer
from oneshot.training import Callback, EdgeMasker, Trainer
from oneshot.training.checkpoint import ArtifactStore

PROPOSALS_ARTIFACT = "proposed"
VERIFICATION_STRATEGIES = ("r", "e")  # As in the paper, networks R and E each decode alone.
COUNT_THRESHOLDS = (3, 2, 1)  # The minimum counts among which validation chooses.
FIXED_COUNT_THRESHOLD = 3  # The minimum count without that choice. It accepts the fewest triples.

START_PROGRESS = 0.55  # Just after the validation at half of the budget, which leaves time to use the result.
# A run with a time budget verifies only if it has taken MIN_TIMED_STEPS steps by MAX_TIMED_PROGRESS.
# Otherwise its steps are so slow that verification would exceed the budget.
MIN_TIMED_STEPS = 100
MAX_TIMED_PROGRESS = 0.75

PathScorerFactory = Callable[[SelfHier, GraphContext, np.ndarray], PathScorer]
"""Builds a scorer from the model, the message-passing graph and the proposed triples that paths may take."""


class SelfVerificationCallback(Callback):
    """Proposes missing triples once during training, and accepts those that raise the validation MRR.

    Training then continues with the same weights, and with the accepted triples as edges for the paths.

    Args:
        artifacts: Stores the proposals.
        build_scorer: Builds the scorers that decode and validate.
        verification_ratio: The number of queries to decode, as a fraction of those that the whole run trains
            on. Zero disables self-verification.
        match_validation: Whether the validation MRR selects the minimum count of an accepted triple. If
            False, that count is `FIXED_COUNT_THRESHOLD`.
    """

    def __init__(
        self,
        artifacts: ArtifactStore,
        build_scorer: PathScorerFactory,
        *,
        verification_ratio: float,
        match_validation: bool = True,
    ) -> None:
        self.artifacts = artifacts
        self.build_scorer = build_scorer
        self.verification_ratio = verification_ratio
        self.match_validation = match_validation

    def on_resume(self, trainer: Trainer) -> None:
        """Restores the proposals, if the interrupted run had completed self-verification."""
        _set_proposals(trainer, load_proposals(self.artifacts, trainer.edge_masker.graph))

    def on_step_start(self, trainer: Trainer) -> None:
        """Runs self-verification once the progress has reached `START_PROGRESS`."""
        if trainer.state.progress >= START_PROGRESS and self._can_verify(trainer):
            self._run_verification(trainer)

    def on_early_stop(self, trainer: Trainer) -> None:
        """Runs self-verification if the run ends before it was due."""
        if self._can_verify(trainer):
            self._run_verification(trainer)

    def _can_verify(self, trainer: Trainer) -> bool:
        """Returns whether self-verification is enabled, has not run yet, and fits the budget."""
        if self.verification_ratio == 0 or cast(SelfHier, trainer.averaged_model).proposals is not None:
            return False
        if trainer.options.is_time_budgeted:
            return trainer.state.step >= MIN_TIMED_STEPS and trainer.state.progress <= MAX_TIMED_PROGRESS
        return True

    def _run_verification(self, trainer: Trainer) -> None:
        """Proposes triples with the averaged weights, selects a threshold, and stores the result."""
        model = cast(SelfHier, trainer.averaged_model)
        state = trainer.state
        trainer.save_checkpoint()  # An interrupted verification restarts from here.
        scaled_query_count = self.verification_ratio * trainer.edge_masker.batch_size * state.step
        max_queries = math.ceil(scaled_query_count / max(state.progress, START_PROGRESS))
        counter = ProgressCounter(trainer.reporter, "Self-verification, in queries", max_queries)

        def report_progress(num_queries: int) -> None:
            counter.advance(num_queries)
            if trainer.is_interrupted():
                trainer.raise_interrupt()

        def compute_validation_mrr(proposed_triples: np.ndarray) -> float:
            scorer = self.build_scorer(model, trainer.validator.context, proposed_triples)
            return trainer.validator.evaluate_scorer(scorer, trainer.estimate_validation_size()).mrr

        proposals = trainer.distributed.run_on_main_process(
            partial(
                propose_triples, model, trainer.edge_masker, self.build_scorer, max_queries, report_progress
            )
        )
        if self.match_validation:
            proposals = select_threshold(proposals, compute_validation_mrr)
        else:
            proposals = replace(
                proposals, num_accepted=int((proposals.counts >= FIXED_COUNT_THRESHOLD).sum())
            )
        _set_proposals(trainer, proposals)
        trainer.distributed.run_on_main_process(
            partial(self.artifacts.save_artifact, PROPOSALS_ARTIFACT, proposals.to_tensors())
        )
        num_proposed = len(proposals.triples)
        trainer.reporter.note(
            f"Self-verification proposed {num_proposed:,} facts, and uses {proposals.num_accepted:,}."
        )


def load_proposals(artifacts: ArtifactStore, graph: KnowledgeGraph) -> Proposals | None:
    """Loads the stored proposals and checks their ids against `graph`. Returns None if there are none."""
    if not artifacts.has_artifact(PROPOSALS_ARTIFACT):
        return None
    with artifacts.open_artifact(PROPOSALS_ARTIFACT) as tensors:
        proposals = Proposals.from_tensors(tensors)
        replace(graph, train=proposals.triples).check_ids()
        return proposals


def propose_triples(
    model: SelfHier,
    edge_masker: EdgeMasker,
    build_scorer: PathScorerFactory,
    max_queries: int,
    report_progress: Callable[[int], None],
) -> Proposals:
    """Decodes masked training queries, and counts the new hops on the best paths to their answers.

    Args:
        model: The model that decodes.
        edge_masker: The source of the queries. At most one epoch is decoded.
        build_scorer: Builds the scorer of each masking round.
        max_queries: The number of queries to decode, which is rounded up to whole batches.
        report_progress: Called after each batch with its number of queries.

    Returns:
        The hops that are neither training triples nor self-loops, with none of them accepted.
    """
    graph = edge_masker.graph
    max_batches = math.ceil(max_queries / edge_masker.batch_size)
    batches = _iter_query_batches(model, edge_masker, build_scorer)
    hop_arrays = [np.empty((0, 3), np.int64)]
    for scorer, targets, query_indices in itertools.islice(batches, max_batches):
        decode_chunk = partial(_decode_hops, scorer, targets, query_indices)
        hop_arrays += scorer.context.chunk_runner.map_chunks(decode_chunk, len(query_indices))
        report_progress(len(query_indices))

    forward_triples = to_forward_triples(np.vstack(hop_arrays), graph.num_relations)
    triples, counts = np.unique(forward_triples, axis=0, return_counts=True)
    is_self_loop = triples[:, 0] == triples[:, 2]
    is_new = ~is_self_loop & ~AnswerIndex(graph.train).contains(triples)
    order = np.flatnonzero(is_new)[np.argsort(-counts[is_new], kind="stable")]
    return Proposals(triples[order], counts[order])


def select_threshold(proposals: Proposals, compute_mrr: Callable[[np.ndarray], float]) -> Proposals:
    """Accepts the proposals whose count reaches the best of `COUNT_THRESHOLDS`, or none if that is best.

    Args:
        proposals: The result of `propose_triples`.
        compute_mrr: Returns the validation MRR when paths may take the given triples.

    Returns:
        The proposals with `num_accepted` set. Of equally good choices, the one with fewer triples wins.
    """
    accepted_counts = {0, *(int((proposals.counts >= threshold).sum()) for threshold in COUNT_THRESHOLDS)}
    if len(accepted_counts) == 1:
        return proposals
    num_accepted = max(sorted(accepted_counts), key=lambda count: compute_mrr(proposals.triples[:count]))
    return replace(proposals, num_accepted=num_accepted)


def _set_proposals(trainer: Trainer, proposals: Proposals | None) -> None:
    """Gives the proposals to the trained model and to its average."""
    for model in (trainer.model, trainer.averaged_model):
        cast(SelfHier, model).proposals = proposals


def _iter_query_batches(
    model: SelfHier, edge_masker: EdgeMasker, build_scorer: PathScorerFactory
) -> Iterator[tuple[PathScorer, AnswerIndex, np.ndarray]]:
    """Yields each batch of the first epoch: its round's scorer and targets, and its query indices."""
    for round_index in range(edge_masker.num_distinct_rounds_per_epoch):
        masking_round = edge_masker.get_round(round_index)
        scorer = build_scorer(model, masking_round.context, model.accepted_triples)
        # The round's own batches repeat a query that has many answers, but one decoding covers them all.
        order = np.random.default_rng(round_index).permutation(len(masking_round.targets))
        for query_indices in split_array(order, max_size=edge_masker.batch_size):
            yield scorer, masking_round.targets, query_indices


def _decode_hops(
    scorer: PathScorer, targets: AnswerIndex, query_indices: np.ndarray, chunk: slice
) -> np.ndarray:
    """Decodes `query_indices[chunk]`, and returns the hops [n, 3] of the best paths to their answers."""
    entity, relation = targets.unique_queries[:, query_indices[chunk]]
    remaining_answers = iter(targets.get_answers(entity, relation))
    queries = scorer.context.sample_subgraphs(entity, relation)
    hop_arrays = [np.empty((0, 3), np.int64)]
    for vocabulary, _, _ in scorer.encode_queries(queries, queries.subgraphs.n_id):
        answers = list(itertools.islice(remaining_answers, len(vocabulary.root)))
        for strategy in VERIFICATION_STRATEGIES:
            decoded = scorer.decoder.search_paths(scorer.model, vocabulary, strategy)
            hop_arrays += _iter_best_paths(decoded, vocabulary, answers)
    return np.vstack(hop_arrays)


def _iter_best_paths(
    decoded: DecodedPaths, vocabulary: PathVocabulary, answers: list[np.ndarray]
) -> Iterator[np.ndarray]:
    """Yields the hops, in global ids, of the best path to each answer other than the target triple itself."""
    for query_index, answer_ids in enumerate(answers):
        best_paths: dict[int, np.ndarray] = {}
        for answer, _, hops in decoded.iter_paths_to(vocabulary, query_index, answer_ids):
            is_direct = hops[:, 1].tolist() == [vocabulary.query_relation[query_index]]
            if not is_direct:
                best_paths.setdefault(answer, hops)
        yield from best_paths.values()
