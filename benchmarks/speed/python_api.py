"""Times each feature of the Python API on one graph, with compiled kernels."""

import ctypes
import itertools
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

import oneshot
from benchmarks.measurement import measure_call
from benchmarks.sampler import build_scipy_sampler
from benchmarks.speed.result import Baseline, FeatureResult
from benchmarks.speed.roofline import Roofline
from benchmarks.speed.workspace import (
    NUM_EVALUATED_TRIPLES,
    NUM_SELFHIER_STEPS,
    NUM_TRAINING_STEPS,
    Workspace,
    read_triples,
)
from oneshot.data import KnowledgeGraph, load_dataset
from oneshot.data.queries import to_queries
from oneshot.engine.builders import build_context, build_trainer
from oneshot.engine.families import build_model
from oneshot.engine.run_directory import RunDirectory
from oneshot.runtime.allocator import retain_freed_memory
from oneshot.selfhier.adjacency import build_adjacency
from oneshot.selfhier.rule_mining import mine_rules

NUM_SEEDS = 64
NUM_TIMED_STEPS = 200  # Enough to include the start of a new masking round on a small graph.
NUM_EXPLAINED_QUERIES = 8
NUM_DECODED_QUERIES = 64
# The roofline bounds assume these numbers of passes.
INDEXING_PASSES = 4  # Over the training triples, to build the indexes of a graph.
SAMPLER_BUILD_PASSES = 2  # Over the edges.
THREE_EXPLANATIONS_PASSES = 5  # Of the model over one query.
TEN_EXPLANATIONS_PASSES = 12


def measure_python_api(workspace: Workspace, roofline: Roofline) -> Iterator[FeatureResult]:
    """Yields the result of each feature, and saves the GNN run and the SelfHier run in `workspace`."""
    graph = load_dataset(workspace.graph_directory)  # Also warms up the readers.
    yield measure_loading(workspace, roofline)
    benchmark = RunBenchmark(graph, workspace, roofline)
    yield from benchmark.measure_sampler()
    yield from benchmark.measure_training()
    yield benchmark.measure_evaluation()
    yield from benchmark.measure_persistence()
    yield from benchmark.measure_inference()
    yield from benchmark.measure_selfhier()


def measure_feature(
    feature: str,
    unit: str,
    function: Callable[[], object],
    bound_seconds: float,
    *,
    repeats: int = 1,
    num_units: int = 1,
    baseline: Baseline | None = None,
) -> FeatureResult:
    """Measures `repeats` calls of `function`, each of which does `num_units` units of work."""
    seconds, peak_bytes = measure_call(function, repeats, num_units)
    return FeatureResult(feature, unit, seconds, peak_bytes, bound_seconds, baseline)


def measure_baseline(name: str, function: Callable[[], object], repeats: int, num_units: int = 1) -> Baseline:
    """Measures another library, and releases the memory that it freed, so that later peaks exclude it."""
    seconds, _ = measure_call(function, repeats, num_units)
    ctypes.CDLL(None).malloc_trim(0)
    return Baseline(name, seconds)


def measure_loading(workspace: Workspace, roofline: Roofline) -> FeatureResult:
    """Measures `load_dataset` against pandas."""
    paths = sorted(workspace.graph_directory.iterdir())
    bound_seconds = roofline.estimate_transfer(sum(path.stat().st_size for path in paths))
    load_graph = partial(load_dataset, workspace.graph_directory)
    baseline = measure_baseline("pandas", partial(_load_with_pandas, paths), repeats=3)
    return measure_feature("Loading", "graph", load_graph, bound_seconds, repeats=3, baseline=baseline)


class RunBenchmark:
    """Trains a short run, which also compiles the kernels, and measures the features that need one.

    Peak memory is that of the whole process, so it includes the attributes of this object.
    """

    def __init__(self, graph: KnowledgeGraph, workspace: Workspace, roofline: Roofline) -> None:
        self.workspace = workspace
        self.roofline = roofline
        self.graph = graph
        self.run = oneshot.train(
            workspace.graph_directory, out=workspace.gnn_run_path, steps=NUM_TRAINING_STEPS, device="cpu"
        )
        self.settings = self.run.settings
        self.context = build_context(self.graph, self.graph.train, self.settings)
        self.model = build_model(self.settings, self.graph)
        valid_queries = to_queries(self.graph.valid, self.graph.num_relations)
        self.queries = np.random.default_rng(0).permutation(valid_queries)
        self.query_table = read_triples(workspace.queries_path)
        self.indexing_bound = roofline.estimate_transfer(INDEXING_PASSES * self.graph.train.nbytes)
        # Each timed call takes the next query, so that it does not repeat the previous one.
        query_records = self.query_table[["head", "relation"]].to_dict("records")
        self._query_arguments: Iterator[Any] = itertools.cycle(query_records)

    @cached_property
    def scoring_bound(self) -> float:
        """The roofline bound of scoring all entities for one query."""
        return self.roofline.estimate_query(self.model, self.context, self.queries, is_training=False)

    def measure_sampler(self) -> Iterator[FeatureResult]:
        """Measures building a sampler, finding the top K nodes, and extracting subgraphs."""
        edge_index = self.graph.train[:, ::2].T
        num_nodes = self.graph.num_entities
        result = measure_feature(
            "Building a sampler",
            "graph",
            partial(oneshot.PPRSampler, edge_index, **self.settings.sampler_options),
            self.roofline.estimate_transfer(SAMPLER_BUILD_PASSES * edge_index.nbytes),
            repeats=3,
        )
        baseline = measure_baseline(
            "SciPy", partial(_symmetrize_with_scipy, edge_index, num_nodes), repeats=3
        )
        yield replace(result, baseline=baseline)

        sampler = self.context.sampler
        seeds = self.queries[:NUM_SEEDS, 0]
        scipy_sampler = build_scipy_sampler(
            edge_index, num_nodes, seeds, max_nodes=sampler.k, restart=self.settings.restart
        )
        baseline = measure_baseline("SciPy", partial(scipy_sampler.topk, seeds), 1, num_units=len(seeds))
        del scipy_sampler
        bound_seconds = self.roofline.estimate_sampling(sampler)
        measure_seeds = partial(measure_feature, bound_seconds=bound_seconds, repeats=3, num_units=len(seeds))
        yield measure_seeds("The top K", "seed", partial(sampler.topk, seeds), baseline=baseline)
        sampler(seeds)  # Imports PyG.
        yield measure_seeds("A batch of subgraphs", "seed", partial(sampler, seeds))

    def measure_training(self) -> Iterator[FeatureResult]:
        """Measures the first step, which builds the indexes of a masking round, and the steps after it."""
        trainer = build_trainer(self.model, self.graph, self.settings, RunDirectory(self.workspace.directory))
        losses = trainer.train_steps()
        with retain_freed_memory():
            yield measure_feature("The first step", "run", partial(next, losses), self.indexing_bound)
            seconds, peak_bytes = measure_call(
                partial(sum, itertools.islice(losses, NUM_TIMED_STEPS)),
                num_units=NUM_TIMED_STEPS * self.settings.batch_size,
            )
        bound_seconds = self.roofline.estimate_query(self.model, self.context, self.queries, is_training=True)
        yield FeatureResult("A training step", "query", seconds, peak_bytes, bound_seconds)

    def measure_evaluation(self) -> FeatureResult:
        """Measures the ranking of validation triples, per distinct query."""
        queries = to_queries(self.graph.valid[:NUM_EVALUATED_TRIPLES], self.graph.num_relations)
        num_queries = len(np.unique(queries[:, :2], axis=0))
        evaluate_run = partial(self.run.evaluate, "valid", limit=NUM_EVALUATED_TRIPLES)
        return measure_feature("Evaluation", "query", evaluate_run, self.scoring_bound, num_units=num_queries)

    def measure_persistence(self) -> Iterator[FeatureResult]:
        """Measures saving and opening the run."""
        run_path = self.run.path
        bound_seconds = self.roofline.estimate_transfer(
            sum(path.stat().st_size for path in run_path.iterdir())
        )
        yield measure_feature("Saving a run", "run", partial(_save_run, self.run), bound_seconds, repeats=3)
        open_run = partial(oneshot.load, run_path, device="cpu")
        yield measure_feature("Opening a run", "run", open_run, bound_seconds, repeats=3)

    def measure_inference(self) -> Iterator[FeatureResult]:
        """Measures predictions and explanations, starting from a run that has built no indexes."""
        self.run = oneshot.load(self.run.path, device="cpu")
        yield measure_feature("The first prediction", "query", self._predict_next_query, self.indexing_bound)
        yield measure_feature(
            "One prediction", "query", self._predict_next_query, self.scoring_bound, repeats=30
        )
        yield measure_feature(
            "Many predictions",
            "query",
            partial(self.run.predict, queries=self.workspace.queries_path),
            self.scoring_bound,
            num_units=len(self.query_table),
        )
        yield measure_feature(
            "A prediction with new facts",
            "query",
            partial(self._predict_next_query, facts=self.workspace.extra_triples_path),
            self.indexing_bound,
            repeats=3,
        )
        yield measure_feature(
            "Explaining three answers",
            "query",
            lambda: self.run.explain(**next(self._query_arguments)),
            THREE_EXPLANATIONS_PASSES * self.scoring_bound,
            repeats=9,
        )
        head, relation, tail = read_triples(self.workspace.graph_directory / "train.tsv").iloc[0]
        yield measure_feature(
            "Explaining a known triple",
            "query",
            partial(self.run.explain, head=head, relation=relation, tail=tail),
            self.indexing_bound,
            repeats=3,
        )
        yield measure_feature(
            "Ten predictions with reasons",
            "query",
            partial(self.run.predict, queries=self.query_table[:NUM_EXPLAINED_QUERIES], explain=True),
            TEN_EXPLANATIONS_PASSES * self.scoring_bound,
            num_units=NUM_EXPLAINED_QUERIES,
        )

    def measure_selfhier(self) -> Iterator[FeatureResult]:
        """Measures rule mining, and then decoding with a SelfHier run, which replaces `self.run`."""
        adjacency = build_adjacency(self.graph.train, self.graph.num_entities, self.graph.num_relations)
        yield measure_feature(
            "Mining rules",
            "graph",
            partial(mine_rules, adjacency, np.random.default_rng(0)),
            self.roofline.estimate_transfer(sum(array.nbytes for array in adjacency)),
        )
        self.run = oneshot.train(
            self.workspace.graph_directory,
            out=self.workspace.selfhier_run_path,
            model="selfhier",
            steps=NUM_SELFHIER_STEPS,
            verification=0,
            device="cpu",
        )
        self._predict_next_query()  # Builds the indexes.
        yield measure_feature(
            "Decoding paths",
            "query",
            partial(self.run.predict, queries=self.query_table[:NUM_DECODED_QUERIES]),
            self.scoring_bound,
            num_units=NUM_DECODED_QUERIES,
        )

    def _predict_next_query(self, **options: Any) -> pd.DataFrame:
        return self.run.predict(**next(self._query_arguments), **options)


def _load_with_pandas(paths: list[Path]) -> object:
    """Assigns ids and drops duplicates, but validates nothing."""
    table = pd.concat(map(read_triples, paths)).drop_duplicates()
    return pd.factorize(pd.concat([table["head"], table["tail"]])), pd.factorize(table["relation"])


def _symmetrize_with_scipy(edge_index: np.ndarray, num_nodes: int) -> sp.csr_array:
    """Builds only the symmetric adjacency matrix, which is a part of what a sampler builds."""
    adjacency = sp.csr_array((np.ones(edge_index.shape[1], bool), tuple(edge_index)), (num_nodes, num_nodes))
    return adjacency + adjacency.T


def _save_run(run: oneshot.Run) -> None:
    """Writes the settings, the graph and the weights of `run` to a temporary directory."""
    with tempfile.TemporaryDirectory() as temporary_path:
        run_directory = RunDirectory(Path(temporary_path))
        run_directory.create_run(run.settings, run.graph)
        run_directory.save_best_weights(run.model, 1, run.calibration)
