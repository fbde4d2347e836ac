"""Trains ComplEx alone, as a baseline on a dataset that lists negatives: python -m benchmarks.complex

It runs the embedding pretraining of `oneshot train`, but on all training triples and for the whole budget.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch

from oneshot import Settings
from oneshot.data import KnowledgeGraph, load_dataset
from oneshot.data.queries import to_queries
from oneshot.evaluation import compute_ranks
from oneshot.models import ComplEx
from oneshot.runtime.allocator import retain_freed_memory
from oneshot.runtime.chunking import split_by_size
from oneshot.runtime.device import CPU
from oneshot.training.budget import Budget
from oneshot.training.complex_pretraining import ComplExTrainer

QUERY_CHUNK_SIZE = 32


def compute_mrr(model: ComplEx, graph: KnowledgeGraph, split: str, limit: int | None) -> float:
    """Computes the MRR among the listed negatives, on both sides of `limit` sampled triples of `split`."""
    queries = to_queries(graph.get_held_out_triples(split, limit), graph.num_relations)
    triple_indices = graph.select_held_out_indices(split, limit)
    # [num_queries, num_negatives]
    negative_ids = np.asarray(graph.negatives[split]).take(triple_indices, axis=1).reshape(len(queries), -1)
    ranks = []
    for chunk in split_by_size(len(queries), QUERY_CHUNK_SIZE):
        entity, relation, answer = queries[chunk].T
        ranked_ids = np.column_stack([answer, negative_ids[chunk]])  # [chunk_size, 1 + num_negatives]
        candidate_ids, column_index = np.unique(ranked_ids, return_inverse=True)
        scores = model.compute_log_odds(
            torch.from_numpy(entity), torch.from_numpy(relation), torch.from_numpy(candidate_ids)
        )
        scores = scores.gather(1, torch.from_numpy(column_index).view(ranked_ids.shape))
        ranks.append(compute_ranks(scores[:, 0], scores[:, 1:]))
    return float(np.mean(1 / np.concatenate(ranks)))


def main() -> None:
    """Prints the number of training steps, and the MRR on each split."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default="ogbl-biokg")
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--decay", type=float, default=Settings.embedding_decay)
    parser.add_argument("--splits", nargs="+", default=["valid", "test"])
    parser.add_argument("--limit", type=int)
    args = parser.parse_args()
    graph = load_dataset(args.dataset, data_dir=args.data_dir)
    settings = Settings(embedding_width=args.width, embedding_decay=args.decay)
    with retain_freed_memory():
        trainer = ComplExTrainer(
            graph,
            hidden_channels=settings.embedding_width,
            regularization_weight=settings.embedding_decay,
            seed=settings.seed,
            device=CPU,
        )
        budget = Budget(max_steps=None, time_limit_minutes=args.minutes, start_time=time.monotonic())
        num_steps = sum(1 for _ in trainer.train_steps(graph.train, budget))
        print(f"{num_steps:,} steps")
        for split in args.splits:
            print(f"{split} MRR {compute_mrr(trainer.embeddings, graph, split, args.limit):.4f}", flush=True)


if __name__ == "__main__":
    main()
