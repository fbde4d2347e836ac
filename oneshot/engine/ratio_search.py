"""The second level of `tune`: the node and edge ratios of each query relation, with the predictor frozen."""

import itertools
import time
from collections.abc import Callable, Collection

import numpy as np
import optuna

from oneshot.data.queries import is_inverse_relation, to_base_relation
from oneshot.engine.builders import build_context
from oneshot.engine.families import build_scorer
from oneshot.engine.run import Run
from oneshot.evaluation import RankingTask, rank_answers

MIN_QUERIES = 40  # A relation with fewer validation queries keeps the run's ratios: a gain would be noise.
MAX_QUERIES = 400  # Limits the time of one trial.
MAX_TRIALS = 20  # For each query relation.
SEARCH_RANGE_FACTOR = 4  # The node ratio is searched within this factor of the run's own.
NODE_LIMIT_SETTINGS = frozenset({"node_ratio", "max_nodes"})


def select_searched_ratios(fixed_names: Collection[str]) -> tuple[str, ...]:
    """Returns those of "node_ratio" and "edge_ratio" that the settings `fixed_names` leave to the search."""
    if "relation_ratios" in fixed_names:
        return ()
    node_names = ("node_ratio",) if NODE_LIMIT_SETTINGS.isdisjoint(fixed_names) else ()
    return node_names if "edge_ratio" in fixed_names else (*node_names, "edge_ratio")


def search_ratios(
    run: Run,
    open_study: Callable[[str], optuna.Study],
    deadline: float,
    searched_ratios: tuple[str, ...] = ("node_ratio", "edge_ratio"),
) -> dict[str, dict[str, list[float]]]:
    """Searches for better sampler ratios, with one trial for each query relation in turn.

    Half of a relation's validation queries are the objective of its search. The best trial is accepted only
    if it also beats the run's own ratios on the other half, by more than the standard error.

    Args:
        run: The run whose model is frozen.
        open_study: Creates or reopens the Optuna study with a given name.
        deadline: The `time.monotonic` value after which no trial starts.
        searched_ratios: The result of `select_searched_ratios`. The other ratio keeps the run's value.

    Returns:
        The value of the `relation_ratios` setting.
    """
    search = _RatioSearch(run, searched_ratios)
    # A search of one ratio must not reuse the trials of an earlier invocation that searched both.
    study_prefix = searched_ratios[0] if len(searched_ratios) == 1 else "ratios"

    def open_relation_study(relation: int) -> optuna.Study:
        return open_study(f"{study_prefix}-{run.path.name}-{relation}")

    studies = {}
    for _, relation in itertools.product(range(MAX_TRIALS), search.relations):
        if time.monotonic() > deadline:
            break
        if relation not in studies:
            studies[relation] = open_relation_study(relation)
        if len(studies[relation].trials) < MAX_TRIALS:
            search.run_trial(studies[relation], relation)

    # Studies of an earlier invocation count too, even if this one had no time to reach them.
    graph = run.graph
    relation_ratios: dict[str, dict[str, list[float]]] = {}
    for relation in search.relations:
        ratios = _get_confirmed_ratios(open_relation_study(relation))
        if ratios is not None:
            relation_name = graph.vocabulary.relations[to_base_relation(relation, graph.num_relations)]
            side = "head" if is_inverse_relation(relation, graph.num_relations) else "tail"
            relation_ratios.setdefault(relation_name, {})[side] = ratios
    return relation_ratios


class _RatioSearch:
    """Evaluates trial ratios on the validation queries of one relation at a time.

    Attributes:
        relations: The query relations (counting inverses) with enough queries, the most frequent first.
    """

    def __init__(self, run: Run, searched_ratios: tuple[str, ...]) -> None:
        graph = run.graph
        self._context = build_context(graph, graph.train, run.settings, run.model.device)
        self._scorer = build_scorer(run.model, run.settings, self._context)
        self._task = RankingTask(graph, "valid", filter_splits=("train", "valid"))
        self._default_node_ratio = self._context.sampler.k / graph.num_entities
        self._default_ratios = {"node_ratio": self._default_node_ratio, "edge_ratio": run.settings.edge_ratio}
        self._searched_ratios = searched_ratios
        self._baseline_reciprocal_ranks: dict[int, np.ndarray] = {}

        # The seed is fixed, so that a resumed search divides the queries into the same halves.
        self._rows = np.random.default_rng(0).permutation(len(self._task.queries))
        self._row_relations = self._task.queries[self._rows, 1]
        query_counts = np.bincount(self._row_relations)
        by_frequency = np.argsort(-query_counts, kind="stable")
        self.relations: list[int] = by_frequency[query_counts[by_frequency] >= MIN_QUERIES].tolist()

    def run_trial(self, study: optuna.Study, relation: int) -> None:
        """Adds one trial to `study`. Its value is the MRR gain over the sampler's own ratios."""
        if relation not in self._baseline_reciprocal_ranks:
            self._baseline_reciprocal_ranks[relation] = self._compute_reciprocal_ranks(
                relation, [np.nan, np.nan]
            )

        trial = study.ask()
        min_ratio = self._default_node_ratio / SEARCH_RANGE_FACTOR
        max_ratios = {"node_ratio": min(SEARCH_RANGE_FACTOR * self._default_node_ratio, 1), "edge_ratio": 1}
        ratios_by_name = dict(self._default_ratios)
        for name in self._searched_ratios:
            ratio = trial.suggest_float(name, min_ratio, max_ratios[name], log=True)
            ratios_by_name[name] = float(f"{ratio:.3g}")  # A short value for the config.
        ratios = list(ratios_by_name.values())

        gains = self._compute_reciprocal_ranks(relation, ratios) - self._baseline_reciprocal_ranks[relation]
        search_half, holdout_half = np.array_split(gains, 2)
        standard_error = holdout_half.std() / np.sqrt(len(holdout_half))
        if search_half.mean() > 0 and holdout_half.mean() > standard_error:
            trial.set_user_attr("confirmed", ratios)
        study.tell(trial, search_half.mean())

    def _compute_reciprocal_ranks(self, relation: int, ratios: list[float]) -> np.ndarray:
        """Ranks the queries of `relation` under a node and an edge ratio. NaN selects the sampler's own."""
        relation_ratios = self._context.relation_ratios.copy()
        relation_ratios[relation] = ratios
        scorer = self._scorer.with_context(self._context.replace(relation_ratios=relation_ratios))
        rows = self._rows[self._row_relations == relation][:MAX_QUERIES]
        return 1 / rank_answers(scorer, self._task, rows).ranks


def _get_confirmed_ratios(study: optuna.Study) -> list[float] | None:
    """Returns the ratios of the best trial, if they also improved the held-out half of the queries."""
    if not study.get_trials(states=[optuna.trial.TrialState.COMPLETE]):
        return None
    return study.best_trial.user_attrs.get("confirmed")
