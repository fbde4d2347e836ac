"""Ranking metrics."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """The result of an evaluation. Fractions range from 0 to 1.

    Attributes:
        mrr: The mean reciprocal rank.
        hits_at_1, hits_at_3, hits_at_10: The fraction of answers whose rank is at most 1, 3 or 10.
        queries: The number of ranked answers: one for each triple and side.
        coverage: The fraction of answers that are inside their query's subgraph.
        frequency_baseline_mrr: The MRR of ranking entities by how often they answer the relation in the
            training triples.
        split: "valid" or "test".
        side: The predicted endpoint: "both", "head" or "tail".
        by_relation: The metrics of each relation, by name.
        by_side: The metrics for "tail" and for "head". The entries of `by_relation` have these too.
        cold_start: If requested, the metrics of queries whose source entity ("emerging head"), answer
            ("emerging answer") or both ("both emerging") are outside the training graph's largest connected
            component. Groups without queries are omitted.
    """

    mrr: float
    hits_at_1: float
    hits_at_3: float
    hits_at_10: float
    queries: int
    coverage: float
    frequency_baseline_mrr: float
    split: str
    side: str
    by_relation: dict[str, "Metrics"] = field(default_factory=dict, repr=False)
    by_side: dict[str, "Metrics"] = field(default_factory=dict, repr=False)
    cold_start: dict[str, "Metrics"] = field(default_factory=dict, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Returns the overall metrics. The keys are those of the JSON output and of `metrics.csv`."""
        return {
            "mrr": self.mrr,
            "hits@1": self.hits_at_1,
            "hits@3": self.hits_at_3,
            "hits@10": self.hits_at_10,
            "queries": self.queries,
            "coverage": self.coverage,
            "frequency_baseline_mrr": self.frequency_baseline_mrr,
            "split": self.split,
            "side": self.side,
        }

    def to_frame(self) -> "pd.DataFrame":
        """Returns a table with a row for each relation and side. The relation "" means all relations."""
        import pandas as pd  # Slow to import, and evaluation does not otherwise need it.

        rows = []
        for relation_name, relation_metrics in [("", self), *self.by_relation.items()]:
            metrics_by_side = {relation_metrics.side: relation_metrics} | relation_metrics.by_side
            for side, metrics in metrics_by_side.items():
                rows.append({"relation": relation_name, "side": side} | metrics.to_dict())
        return pd.DataFrame(rows)


def compute_metrics(
    ranks: np.ndarray, in_subgraph: np.ndarray, baseline_ranks: np.ndarray, split: str, side: str
) -> Metrics:
    """Computes the overall metrics of some ranked answers.

    Args:
        ranks: The rank of each answer under the model, shape [num_answers].
        in_subgraph: Whether each answer is inside its query's subgraph, shape [num_answers].
        baseline_ranks: The rank of each answer under the frequency baseline, shape [num_answers].
        split, side: Stored in the result.
    """
    return Metrics(
        mrr=float(np.mean(1 / ranks)),
        hits_at_1=float(np.mean(ranks <= 1)),
        hits_at_3=float(np.mean(ranks <= 3)),
        hits_at_10=float(np.mean(ranks <= 10)),
        queries=len(ranks),
        coverage=float(np.mean(in_subgraph)),
        frequency_baseline_mrr=float(np.mean(1 / baseline_ranks)),
        split=split,
        side=side,
    )
