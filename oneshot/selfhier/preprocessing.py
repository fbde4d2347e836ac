"""What SelfHier derives from the training graph before its first step, and again after self-verification."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from oneshot.data import KnowledgeGraph
from oneshot.runtime.seeding import RandomStream, create_rng
from oneshot.sampler.ppr_sampler import ratio_to_count
from oneshot.selfhier.adjacency import AdjacencyBuilder
from oneshot.selfhier.hierarchy import Hierarchy
from oneshot.selfhier.rule_mining import NO_RULES, RuleSet, mine_rules
from oneshot.selfhier.transe import train_transe


@dataclass(frozen=True)
class PathSupervision:
    """The sources of the generator's training targets.

    Attributes:
        adjacency_builder: Covers the whole training graph and the accepted proposals. A target path may
            therefore take an edge that is masked for its query, which trains the networks to propose missing
            edges.
        rules: The rules mined from that graph.
        hierarchy: The sub-relations and the clusters.
    """

    adjacency_builder: AdjacencyBuilder
    rules: RuleSet
    hierarchy: Hierarchy


class PathPreprocessor:
    """Computes the `PathSupervision` when it is first needed.

    The result depends only on the arguments, so a resumed run recomputes it and nothing is stored.

    Args:
        graph: The dataset. Only its training triples are read.
        edge_ratio: The maximum fraction of the triples that the subgraph of one vocabulary keeps.
        use_rules: Whether to mine rules.
        transe_channels: The width of the TransE embeddings.
        transe_steps: The number of TransE training steps. Zero leaves the embeddings random.
        num_clusters: The number of entity clusters.
        seed: The seed of the run.
    """

    def __init__(
        self,
        graph: KnowledgeGraph,
        *,
        edge_ratio: float,
        use_rules: bool,
        transe_channels: int,
        transe_steps: int,
        num_clusters: int,
        seed: int,
    ) -> None:
        self.graph = graph
        self.edge_ratio = edge_ratio
        self.use_rules = use_rules
        self.transe_channels = transe_channels
        self.transe_steps = transe_steps
        self.num_clusters = num_clusters
        self.seed = seed

    @cached_property
    def hierarchy(self) -> Hierarchy:
        """The hierarchy. Self-verification does not change it, because the networks keep their weights."""
        graph = self.graph
        rng = create_rng(self.seed, RandomStream.HIERARCHY)
        entity_embeddings, relation_embeddings = train_transe(
            graph.train, graph.num_entities, graph.num_relations, self.transe_channels, self.transe_steps, rng
        )
        return Hierarchy(entity_embeddings, relation_embeddings, graph.train, self.num_clusters, rng)

    def build_supervision(self, proposed_triples: np.ndarray) -> PathSupervision:
        """Indexes the training triples together with `proposed_triples` [n, 3], and mines their rules."""
        triples = np.vstack([self.graph.train, proposed_triples])
        max_edges = ratio_to_count(self.edge_ratio, len(triples))
        adjacency_builder = AdjacencyBuilder(
            triples, self.graph.num_entities, self.graph.num_relations, max_edges
        )
        rules = NO_RULES
        if self.use_rules:
            rng = create_rng(self.seed, RandomStream.RULE_MINING)
            rules = mine_rules(adjacency_builder.full_adjacency, rng)
        return PathSupervision(adjacency_builder, rules, self.hierarchy)
