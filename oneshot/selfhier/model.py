"""The parameters of SelfHier: a GNN, and the networks that generate paths."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from oneshot.features import GraphContext, QueryBatch
from oneshot.models import Predictor, ProfileGNN
from oneshot.models.profile_gnn import EMBEDDING_LR_MULTIPLIER
from oneshot.selfhier.path_transformer import PathTransformer
from oneshot.selfhier.proposals import Proposals

# Relative to the run's learning rate, which is chosen for the GNN.
GENERATOR_LR_MULTIPLIER = 0.6
GENERATOR_EMBEDDING_LR_MULTIPLIER = 3.0

# The number of `EntityTokens.features` of each type of token. `PathVocabularyBuilder` lists them.
NUM_GNN_TOKEN_FEATURES = 5
NUM_TABLE_TOKEN_FEATURES = 2
NUM_CLUSTER_TOKEN_FEATURES = 1


class SelfHier(Predictor):
    """A GNN that scores candidates, and up to four Transformers that generate paths among them.

    From Xu et al., "Cold-Start Multi-hop Reasoning by Hierarchical Guidance and Self-verification" (2023),
    whose names the networks have:

    - R and E generate plain paths, and are the only ones that decode.
    - S generates sub-relations instead of relations, and guides R during training.
    - C generates clusters instead of entities, and guides E during training.

    The networks share no weights except `entity_table`. `forward` returns the scores of the GNN; `PathScorer`
    computes those of the generated paths.

    Args:
        gnn: The GNN, which is trained by its own loss.
        num_relations: The number of relations, not counting inverses.
        num_table_entities: The number of entities, to train an embedding for each as the paper does. With
            zero, the entity tokens are computed from the GNN's states instead.
        generator_channels: The width of each network.
        num_generator_layers: The number of layers of each network.
        num_sub_relations: The number of sub-relations of each relation. Zero leaves out network S.
        num_clusters: The number of entity clusters. Zero leaves out network C.

    Attributes:
        networks: The networks, by name.
        entity_table: The entity embeddings, or None.
        cluster_table: The cluster embeddings of network C, or None.
        proposals: The result of self-verification, or None until that has run.
    """

    def __init__(
        self,
        gnn: ProfileGNN,
        num_relations: int,
        *,
        num_table_entities: int,
        generator_channels: int,
        num_generator_layers: int,
        num_sub_relations: int,
        num_clusters: int,
    ) -> None:
        super().__init__(
            num_layers=gnn.num_layers,
            features=gnn.features,
            floats_per_node=gnn.floats_per_node,
            has_fused_layers=gnn.has_fused_layers,
        )
        self.gnn = gnn
        if num_table_entities > 0:
            entity_channels = generator_channels
            num_entity_features = NUM_TABLE_TOKEN_FEATURES
        else:
            entity_channels = 2 * gnn.hidden_channels + 1  # Node state, log PPR and profile embedding.
            num_entity_features = NUM_GNN_TOKEN_FEATURES

        def build_network(
            tokens_per_relation: int, token_channels: int, num_features: int
        ) -> PathTransformer:
            return PathTransformer(
                num_relations,
                num_sub_relations=tokens_per_relation,
                entity_channels=token_channels,
                num_entity_features=num_features,
                channels=generator_channels,
                num_layers=num_generator_layers,
            )

        self.networks = nn.ModuleDict()
        self.networks["R"] = build_network(1, entity_channels, num_entity_features)
        self.networks["E"] = build_network(1, entity_channels, num_entity_features)
        if num_sub_relations > 0:
            self.networks["S"] = build_network(num_sub_relations, entity_channels, num_entity_features)
        if num_clusters > 0:
            self.networks["C"] = build_network(1, generator_channels, NUM_CLUSTER_TOKEN_FEATURES)
        self.entity_table = (
            nn.Embedding(num_table_entities, generator_channels) if num_table_entities else None
        )
        self.cluster_table = nn.Embedding(num_clusters, generator_channels) if num_clusters else None
        self.proposals: Proposals | None = None

    @property
    def accepted_triples(self) -> np.ndarray:
        """The proposed triples that paths may take as edges, shape [num_accepted, 3]."""
        if self.proposals is None:
            return np.empty((0, 3), np.int64)
        return self.proposals.accepted_triples

    @property
    def has_entity_parameters(self) -> bool:
        """Whether any parameter belongs to an entity, so that graphs with other entities cannot be scored."""
        return self.entity_table is not None or self.gnn.has_entity_parameters

    def get_network(self, name: str) -> PathTransformer:
        """Returns network "R", "E", "S" or "C"."""
        return cast(PathTransformer, self.networks[name])

    @torch.no_grad()
    def initialize_tables(self, entity_embeddings: Tensor, centroids: Tensor) -> None:
        """Fills the tables that exist from TransE, scaled from unit length to entries of unit variance.

        Args:
            entity_embeddings: TransE's entity embeddings, shape [num_entities, generator_channels].
            centroids: Their cluster centroids, shape [num_clusters, generator_channels].
        """
        for table, vectors in ((self.entity_table, entity_embeddings), (self.cluster_table, centroids)):
            if table is not None:
                table.weight.copy_(vectors).mul_(table.embedding_dim**0.5)

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        """Returns the GNN's groups, and one each for the networks, their embeddings and the tables."""
        embeddings = [module.weight for module in self.networks.modules() if isinstance(module, nn.Embedding)]
        embedding_set = set(embeddings)
        other_parameters = [weight for weight in self.networks.parameters() if weight not in embedding_set]
        groups = [
            *self.gnn.get_parameter_groups(),
            {"params": other_parameters, "lr_multiplier": GENERATOR_LR_MULTIPLIER},
            {"params": embeddings, "lr_multiplier": GENERATOR_EMBEDDING_LR_MULTIPLIER},
        ]
        table_weights = [table.weight for table in self._get_tables()]
        if table_weights:
            groups.append({"params": table_weights, "lr_multiplier": EMBEDDING_LR_MULTIPLIER})
        return groups

    def get_clip_groups(self) -> list[list[nn.Parameter]]:
        """Returns the GNN's and the generator's parameters apart, since each has its own loss."""
        generator_modules = [self.networks, *self._get_tables()]
        generator_parameters = [weight for module in generator_modules for weight in module.parameters()]
        return [*self.gnn.get_clip_groups(), generator_parameters]

    def embed_candidates(self, context: GraphContext, candidate_ids: Tensor) -> Tensor:
        """Returns the GNN's query-independent embeddings, shape [num_candidates, hidden_channels]."""
        return self.gnn.embed_candidates(context, candidate_ids)

    def forward(self, batch: QueryBatch, candidate_embeddings: Tensor) -> Tensor:
        """Returns the GNN's scores, shape [num_queries, num_candidates]."""
        return self.gnn(batch, candidate_embeddings)

    def _get_tables(self) -> list[nn.Embedding]:
        """Returns those of `entity_table` and `cluster_table` that exist."""
        return [table for table in (self.entity_table, self.cluster_table) if table is not None]
