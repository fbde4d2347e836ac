"""`Run`, the public interface of a trained model. It delegates to `evaluation`, `inference` and `explain`."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

import numpy as np
import torch

from oneshot.data import KnowledgeGraph, load_dataset
from oneshot.data.graph import SPLITS
from oneshot.engine.builders import adapt_settings, build_context
from oneshot.engine.families import build_model, get_model_family
from oneshot.engine.memory_plan import plan_memory
from oneshot.engine.run_directory import RunDirectory
from oneshot.engine.settings import Settings
from oneshot.errors import OneshotError, OneshotWarning
from oneshot.evaluation import Metrics, RankingTask, ScoreCallback, rank_answers, summarize_ranks
from oneshot.explain.explanation import Explanation
from oneshot.files import PathLike, expand_path
from oneshot.inference.calibration import Calibration
from oneshot.inference.pipeline import InferencePipeline
from oneshot.inference.prediction_table import build_proposal_table
from oneshot.inference.request import PredictionRequest
from oneshot.models import Predictor, Scorer
from oneshot.progress import ProgressCounter, Reporter
from oneshot.runtime.device import resolve_device
from oneshot.runtime.distributed import SINGLE_PROCESS, init_distributed
from oneshot.runtime.threads import use_num_threads

if TYPE_CHECKING:
    import pandas as pd

RESUME_ADVICE = "Unless it is still training, add --resume to its train command to continue it."


class ExplanationOptions(TypedDict, total=False):
    """The types of the keyword arguments that `Run.predict`, `Run.stream` and `Run.explain` share.

    `Run.predict` documents them, and `PredictionRequest` has their defaults.
    """

    head: str | None
    tail: str | None
    candidates: Any
    facts: Any
    labels: Any
    graph: Literal["train", "all"] | None
    columns: str | None
    header: bool | None
    encoding: str | None
    where: str | Sequence[str] | None


class PredictionOptions(ExplanationOptions, total=False):
    """The types of the keyword arguments that `Run.predict` and `Run.stream` share."""

    relation: str | None
    k: int
    include_known: bool
    explain: bool


def load(path: PathLike, *, device: str | torch.device = "auto") -> "Run":
    """Opens a run directory with its best weights. It never writes to the directory.

    Args:
        path: A directory that `oneshot.train` created.
        device: The device to run on. "auto" is a CUDA GPU if there is one, and otherwise the CPU.

    Raises:
        OneshotError: The run stopped before it saved trained weights, or a file is damaged.

    Warns:
        OneshotWarning: The run is unfinished, or uses its last weights because the best are missing.

    Example:
        >>> run = load("runs/demo-gnn")  # doctest: +SKIP
        >>> run.evaluate().mrr  # doctest: +SKIP
    """
    run_directory = RunDirectory(expand_path(path))
    manifest = run_directory.load_manifest()
    settings = run_directory.load_settings()
    weights = run_directory.load_best_weights()
    is_trained = weights.step > 0 or manifest.has_initial_weights
    if manifest.finished:
        is_trained = is_trained or settings.steps != 0
    elif is_trained:
        step = max(run_directory.read_training_state().get("step", 0), weights.step)
        warnings.warn(
            f"{run_directory.path} is unfinished: its last checkpoint is at step {step:,}, and its results "
            f"use the weights of step {weights.step:,}. {RESUME_ADVICE}",
            OneshotWarning,
            stacklevel=2,
        )
    else:
        raise OneshotError(
            f"{run_directory.path} has no trained weights: it is unfinished, and its last checkpoint is at "
            f"step 0. {RESUME_ADVICE}"
        )
    graph = run_directory.load_graph()
    model = build_model(settings, graph).to(resolve_device(device))
    weights.load_into(model)
    get_model_family(settings.model).load_artifacts(model, settings, graph, run_directory)
    return Run(run_directory.path, graph, settings, model, weights.calibration, is_trained=is_trained)


class Run:
    """A trained model with its graph, as `oneshot.train` and `oneshot.load` return it.

    Attributes:
        path: The run directory.
        graph: The names and triples that the model was trained on.
        settings: The settings that it was trained with.
        model: The predictor.
    """

    def __init__(
        self,
        path: Path,
        graph: KnowledgeGraph,
        settings: Settings,
        model: Predictor,
        calibration: Calibration | None = None,
        *,
        is_trained: bool = True,
    ) -> None:
        self.path = path
        self.graph = graph
        self.settings = settings
        self.model = model
        self._is_trained = is_trained
        self._family = get_model_family(settings.model)
        self._scorer_builder = _ScorerBuilder(model, settings, graph)
        self._pipeline = InferencePipeline(
            graph, self._scorer_builder.build_scorer, self._family.build_explainer, calibration
        )

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, graph={self.graph.name!r}, model={self.settings.model!r})"

    @property
    def calibration(self) -> Calibration:
        """The map from scores to probabilities. For an interrupted run, it is fitted on first use."""
        return self._pipeline.calibration

    def evaluate(
        self,
        split: Literal["test", "valid"] = "test",
        *,
        side: Literal["both", "head", "tail"] = "both",
        limit: int | None = None,
        cold_start: bool = False,
        dataset: Any = None,
        data_dir: PathLike | None = None,
        columns: str | None = None,
        header: bool | None = None,
        encoding: str | None = None,
        where: str | Sequence[str] | None = None,
        reporter: Reporter | None = None,
        observer: ScoreCallback | None = None,
        distributed: bool = False,
    ) -> Metrics:
        """Ranks held-out answers among all entities, with only the training triples as the graph.

        A query's other answers in any split are filtered out, and ties get their mean rank. On the OGB
        datasets, an answer is ranked among its given negatives instead.

        Args:
            split: The split to rank.
            side: Which entity of each triple to predict.
            limit: Use only `limit` triples of the split: the first, or on OGB datasets a fixed random sample.
            cold_start: Also report the queries that have an entity outside the largest connected component.
            dataset: Another dataset to evaluate on, with its own training triples as the graph. Its relations
                are matched by name.
            data_dir, columns, header, encoding, where: How to find and read `dataset`; see
                `oneshot.data.load_dataset`.
            reporter: Receives progress updates.
            observer: Is called from several threads with the scores of the answers, shape [n], and those of
                their negatives, shape [n, num_negatives]. Filtered entities have the score -inf.
            distributed: Divide the queries among torchrun's processes, which must all make this call.
        """
        self._check_trained()
        distributed_context = init_distributed(self.model.device) if distributed else SINGLE_PROCESS
        if reporter is None or not distributed_context.is_main_process:
            reporter = Reporter()
        graph = self.graph
        if dataset is not None:
            graph = load_dataset(
                dataset,
                data_dir=data_dir,
                columns=columns,
                header=header,
                encoding=encoding,
                where=where,
                progress=reporter.count,
            )
            self._scorer_builder.check_entities(graph)
            graph = graph.with_relations(self.graph.vocabulary.relations)
            for note in graph.summary():
                reporter.note(note)

        triple_indices = graph.select_held_out_indices(split, limit)
        task = RankingTask(graph, split, filter_splits=SPLITS)
        rows = task.get_rows(triple_indices, side)
        settings = adapt_settings(self.settings, self.graph, len(graph.train))
        memory_plan = plan_memory(self.model, graph, settings, check=False)
        with use_num_threads(memory_plan.num_threads):
            if dataset is None:
                scorer = self._pipeline.scorers.get_scorer("train")
            else:
                scorer = self._scorer_builder.build_scorer(graph, graph.train, has_run_entities=False)
            result = rank_answers(
                scorer,
                task,
                rows,
                progress=ProgressCounter(reporter, "Ranking", len(rows)).advance,
                score_callback=observer,
                distributed=distributed_context,
            )
        cold_start_mask = scorer.context.outside_largest_component if cold_start else None
        return summarize_ranks(result, task, rows, side, outside_largest_component=cold_start_mask)

    def predict(
        self, *, queries: Any = None, reporter: Reporter | None = None, **options: Unpack[PredictionOptions]
    ) -> "pd.DataFrame":
        """Returns the top answers to (head, relation, ?) or (?, relation, tail), or scores given triples.

        `queries`, `candidates`, `facts` and `labels` each take a file path, a DataFrame or a list.

        Args:
            relation: The name of the relation. With `queries`, it is the default for rows that have none.
            head, tail: Entity names or labels. Give one to predict the other, or both to score a triple.
            queries: Instead of `head` and `tail`: rows of head, relation and tail, where the entity to
                predict is empty or "?".
            k: The number of answers for each query. Default: 10.
            include_known: Also list the answers that the graph already contains. Default: False.
            candidates: The only entities that may be listed.
            explain: Add each answer's best path, and a sentence on its contribution. Default: False.
            facts: Extra triples to reason over, which may contain new entities. The run is not changed.
            labels: Entities and their labels, in addition to those of the run. A mapping is also accepted.
            graph: "train" reasons over the training triples, and "all" over all three splits. The default is
                the training triples plus the splits that loading generated, never a split that was provided.
            columns, header, encoding, where: How to read the files; see `oneshot.data.load_dataset`.
            reporter: Receives notes on the inputs, and progress updates.

        Returns:
            The columns head, relation, tail, rank, score, known and probability, best answer first. Labels
            add head_label and tail_label, `explain` adds path and reason, and `queries` adds query, the
            1-based number of the query.

        Example:
            >>> run.predict(head="Ada Marwick", relation="citizen of", k=3)  # doctest: +SKIP
        """
        import pandas as pd  # Slow to import, and evaluation does not need it.

        return pd.concat(self.stream(queries, reporter=reporter, **options), ignore_index=True)

    def stream(
        self, queries: Any = None, *, reporter: Reporter | None = None, **options: Unpack[PredictionOptions]
    ) -> Iterator["pd.DataFrame"]:
        """Yields the table of `predict` in consecutive parts, and takes the same arguments.

        All names are validated by this call, before any query is answered.
        """
        self._check_trained()
        request = PredictionRequest(queries=queries, **options)
        return self._pipeline.iter_prediction_tables(request, reporter)

    def explain(
        self,
        *,
        relation: str,
        k: int = 3,
        html: PathLike | None = None,
        reporter: Reporter | None = None,
        **options: Unpack[ExplanationOptions],
    ) -> list[Explanation]:
        """Returns the paths that support the top new answers to a query, or that support one triple.

        A GNN gives the paths of the graph that contribute most to its score. SelfHier gives the paths that it
        generated.

        Args:
            relation: The name of the relation.
            head, tail: Entity names or labels. Give one to predict the other, or both to explain a triple.
            k: The number of answers to explain, if only one of `head` and `tail` is given.
            html: Also write an HTML report that draws the explanations to this file.
            candidates, facts, labels, graph, columns, header, encoding, where, reporter: As for `predict`.
        """
        if unexpected_names := sorted(options.keys() - ExplanationOptions.__optional_keys__):
            raise TypeError(f"Run.explain() got an unexpected keyword argument {unexpected_names[0]!r}")
        self._check_trained()
        request = PredictionRequest(relation=relation, k=k, explain=True, **options)
        if html is None:
            return self._pipeline.explain_answers(request, reporter)

        from oneshot.report.explanation_html import check_html_path, write_explanation_html  # Slow to import.

        html_path = expand_path(html)
        check_html_path(html_path)
        explanations = self._pipeline.explain_answers(request, reporter)
        write_explanation_html(explanations, html_path)
        return explanations

    def proposed(self) -> "pd.DataFrame":
        """Returns the triples that SelfHier's self-verification proposed and the training graph lacks.

        Returns:
            The columns head, relation, tail, status (always "proposed"), paths (the number of generated paths
            that contain the triple) and used (whether the generator uses it as an edge), by descending paths.
        """
        proposals = self._family.get_proposals(self.model)
        if proposals is None:
            raise OneshotError(
                f"{self.path} has no proposed facts. They come from --model selfhier, with verification "
                "above 0, once it is past the middle of its budget."
            )
        return build_proposal_table(
            proposals.triples, proposals.counts, proposals.num_accepted, self.graph.vocabulary
        )

    def _check_trained(self) -> None:
        if not self._is_trained:
            raise OneshotError(
                f"{self.path} has no trained weights: it was saved with steps=0 and without --weights. "
                "Train it with --resume and --steps or --minutes."
            )


@dataclass(frozen=True)
class _ScorerBuilder:
    """Builds scorers for a run's model on its own graph or on another.

    It is separate from `Run` to avoid a reference cycle, which would delay freeing the model and its graph.
    """

    model: Predictor
    settings: Settings
    training_graph: KnowledgeGraph

    def build_scorer(
        self,
        graph: KnowledgeGraph,
        triples: np.ndarray,
        excluded_triple: np.ndarray | None = None,
        *,
        has_run_entities: bool = True,
        cache: bool = False,
    ) -> Scorer:
        """Builds a scorer that passes messages over `triples`; see `ModelFamily.build_scorer`."""
        self.check_entities(graph)
        settings = adapt_settings(self.settings, self.training_graph, len(triples))
        context = build_context(graph, triples, settings, self.model.device, cache)
        return get_model_family(self.settings.model).build_scorer(
            self.model,
            self.settings,
            context,
            excluded_triple=excluded_triple,
            has_run_entities=has_run_entities,
        )

    def check_entities(self, graph: KnowledgeGraph) -> None:
        """Raises an error if the model has per-entity parameters and `graph` has other entities."""
        hint = get_model_family(self.settings.model).get_inductive_hint(self.settings)
        if hint is None and not self.model.has_entity_parameters:
            return
        if (
            graph is self.training_graph
            or graph.vocabulary.entities == self.training_graph.vocabulary.entities
        ):
            return
        message = "The run has entity embeddings, so it cannot score a graph with other entities."
        raise OneshotError(message if hint is None else f"{message} Train with --set {hint}.")
