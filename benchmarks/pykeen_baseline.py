"""Compares one minute of oneshot with ten minutes of PyKEEN by MRR: python -m benchmarks.pykeen_baseline

It needs the `benchmarks` extra. PyKEEN trains on the same triples and their inverses, and oneshot's code
ranks both models, on both sides of each triple. Short trials on validation triples first select PyKEEN's
recipe.
"""

import contextlib
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from pykeen.losses import CrossEntropyLoss, NSSALoss
from pykeen.models import model_resolver
from pykeen.training import LCWATrainingLoop, SLCWATrainingLoop, TrainingCallback
from pykeen.triples import CoreTriplesFactory

import oneshot
from benchmarks.common import create_parser, print_header, print_row
from oneshot.data import KnowledgeGraph, load_dataset
from oneshot.data.graph import SPLITS
from oneshot.data.queries import to_queries
from oneshot.evaluation import RankingTask, compute_ranks
from oneshot.runtime.allocator import retain_freed_memory
from oneshot.runtime.chunking import split_by_size

BASELINE_TIME_FACTOR = 10  # PyKEEN's training time, as a multiple of oneshot's.
MAX_EPOCHS = 10**6  # Never reached, because the time limit ends the training.
NUM_TRIAL_TRIPLES = 300
QUERY_CHUNK_SIZE = 16

ScoreFunction = Callable[[torch.Tensor], torch.Tensor]
"""Maps entity and relation ids [num_queries, 2] to scores [num_queries, num_entities]."""


@dataclass(frozen=True)
class Recipe:
    """A PyKEEN model and its training options.

    Attributes:
        model_name: The name of the model in PyKEEN.
        model_options: Keyword arguments of the model. The default loss is cross-entropy.
        batch_size: The number of training instances in a step.
        num_negatives: The number of sampled negatives for each triple. None scores all entities.
        learning_rate: The initial learning rate of Adam.
    """

    model_name: str
    model_options: dict[str, Any]
    batch_size: int
    num_negatives: int | None = None
    learning_rate: float = 0.01


DISTMULT_OPTIONS = {"embedding_dim": 128, "regularizer": None, "entity_constrainer": None}
RECIPES = {
    "DistMult, all entities": Recipe("DistMult", DISTMULT_OPTIONS, batch_size=512),
    "DistMult, sampled": Recipe("DistMult", DISTMULT_OPTIONS, batch_size=2048, num_negatives=32),
    "RotatE, sampled": Recipe(
        "RotatE", {"embedding_dim": 64, "loss": NSSALoss(margin=3.0)}, batch_size=2048, num_negatives=16
    ),
    "MuRE, sampled": Recipe("MuRE", {"embedding_dim": 64}, batch_size=2048, num_negatives=32),
    "TuckER, all entities": Recipe("TuckER", {"embedding_dim": 128, "relation_dim": 32}, batch_size=512),
}


class TimeLimitError(Exception):
    """Ends PyKEEN's training loop in the middle of an epoch."""


class TimeLimitCallback(TrainingCallback):
    """Enforces a time limit, and decays the learning rate to zero over its second half, as oneshot does."""

    def __init__(self, time_limit_seconds: float, learning_rate: float) -> None:
        super().__init__()
        self.time_limit_seconds = time_limit_seconds
        self.learning_rate = learning_rate
        self.start_time = time.monotonic()

    def post_batch(self, *_: Any, **__: Any) -> None:
        """Updates the learning rate, or raises `TimeLimitError` at the time limit."""
        remaining_ratio = 1 - (time.monotonic() - self.start_time) / self.time_limit_seconds
        if remaining_ratio <= 0:
            raise TimeLimitError
        self.optimizer.param_groups[0]["lr"] = self.learning_rate * min(1, 2 * remaining_ratio)


def train_pykeen(graph: KnowledgeGraph, recipe: Recipe, minutes: float) -> ScoreFunction:
    """Trains `recipe` on the training triples and their inverses, and returns its tail scoring function."""
    queries = torch.from_numpy(to_queries(graph.train, graph.num_relations))
    triples_factory = CoreTriplesFactory.create(queries, graph.num_entities, 2 * graph.num_relations)
    model_options = {"loss": CrossEntropyLoss()} | recipe.model_options
    model = model_resolver.make(
        recipe.model_name, model_options, triples_factory=triples_factory, random_seed=0
    )
    loop_options = {
        "model": model,
        "triples_factory": triples_factory,
        "optimizer": torch.optim.Adam(model.parameters(), recipe.learning_rate, fused=True),
        "automatic_memory_optimization": False,
    }
    if recipe.num_negatives is None:
        loop = LCWATrainingLoop(**loop_options)
    else:
        sampler_options = {"num_negs_per_pos": recipe.num_negatives, "corruption_scheme": ["tail"]}
        loop = SLCWATrainingLoop(**loop_options, negative_sampler_kwargs=sampler_options)
    with contextlib.suppress(TimeLimitError), retain_freed_memory():
        callback = TimeLimitCallback(60 * minutes, recipe.learning_rate)
        loop.train(triples_factory, MAX_EPOCHS, recipe.batch_size, use_tqdm=False, callbacks=callback)
    return model.eval().score_t


@torch.no_grad()
def compute_mrr(
    compute_scores: ScoreFunction, graph: KnowledgeGraph, split: str, limit: int | None = None
) -> float:
    """Computes the filtered MRR on at most `limit` triples of `split`. "valid" ignores the test split."""
    task = RankingTask(graph, split, filter_splits=SPLITS[: SPLITS.index(split) + 1])
    rows = task.get_rows(graph.select_held_out_indices(split, limit))
    column_index = torch.arange(graph.num_entities)
    ranks = []
    for chunk in split_by_size(len(rows), QUERY_CHUNK_SIZE):
        scores = compute_scores(torch.from_numpy(task.queries[rows[chunk], :2]))
        rows_by_query = list(rows[chunk, None])  # Each row is scored as a separate query.
        for positive_scores, negative_scores in task.iter_score_pairs(rows_by_query, scores, column_index):
            ranks.append(compute_ranks(positive_scores, negative_scores))
    return float(torch.cat(ranks).reciprocal().mean())


def select_recipe(dataset: str, graph: KnowledgeGraph, recipe_names: list[str], minutes: float) -> str:
    """Trains each recipe for `minutes`, prints its validation MRR, and returns the name of the best."""
    mrr_by_recipe = {}
    for recipe_name in recipe_names:
        mrr = compute_mrr(
            train_pykeen(graph, RECIPES[recipe_name], minutes), graph, "valid", NUM_TRIAL_TRIPLES
        )
        print_row(dataset, recipe_name, f"{minutes:g}", "valid", f"{mrr:.3f}")
        mrr_by_recipe[recipe_name] = mrr
    return max(recipe_names, key=lambda name: mrr_by_recipe[name])


def main() -> None:
    """Prints a row for each trial, for PyKEEN's best recipe and for oneshot."""
    parser = create_parser(__doc__, ["WN18RR", "FB15k-237"])
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--trial-minutes", type=float, default=2)
    parser.add_argument("--minutes", type=float, default=1, help="oneshot's budget. 0 runs only the trials.")
    args = parser.parse_args()
    print_header("Graph", "Model", "Minutes", "Split", "MRR")
    for dataset in args.datasets:
        graph = load_dataset(dataset, data_dir=args.data_dir)
        recipe_name = args.recipes[0]
        if len(args.recipes) > 1 or args.minutes == 0:
            recipe_name = select_recipe(dataset, graph, args.recipes, args.trial_minutes)
        if args.minutes == 0:
            continue

        baseline_minutes = BASELINE_TIME_FACTOR * args.minutes
        baseline_mrr = compute_mrr(train_pykeen(graph, RECIPES[recipe_name], baseline_minutes), graph, "test")
        print_row(dataset, recipe_name, f"{baseline_minutes:g}", "test", f"{baseline_mrr:.3f}")
        with tempfile.TemporaryDirectory() as output_directory:
            run = oneshot.train(
                dataset, data_dir=args.data_dir, out=output_directory, minutes=args.minutes, device="cpu"
            )
            print_row(dataset, "oneshot", f"{args.minutes:g}", "test", f"{run.evaluate().mrr:.3f}")


if __name__ == "__main__":
    main()
