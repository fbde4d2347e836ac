"""The model of the one-shot-subgraph paper."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from oneshot.features import QueryBatch
from oneshot.models.predictor import Predictor
from oneshot.models.relational_conv import GatedRelationalConv
from oneshot.ops.gru import gru_cell
from oneshot.ops.indexing import pad_rows

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": torch.relu,
    "tanh": torch.tanh,
}
# The number of [num_nodes, hidden_channels] tensors that one layer and the GRU store for the backward pass.
ACTIVATIONS_PER_LAYER = 12


class PaperPredictor(Predictor):
    """The model of Zhou et al., "Less is More" (ICLR 2024), as in the reference implementation.

    Each layer passes gated messages and feeds their aggregate to a GRU that all layers share. Entities that
    no message reaches score 0, whether or not they are in the subgraph. It uses no candidate features.

    Args:
        num_relations: The number of relations, not counting inverses.
        hidden_channels: The size of node states.
        attention_channels: The size of the hidden layer of each message gate.
        num_layers: The number of hops that messages travel.
        activation: The function applied to each layer's output: "identity", "relu" or "tanh".
        root_init: The initial state of the source node: all ones ("binary") or an embedding of the query
            relation ("relation").
        residual: Whether a node's state is added to the layer's output before the GRU.
        concat: Whether the readout uses the states of all layers, or only those of the last.
        readout: A node's score is the dot product of its final representation with a learned vector
            ("linear") or with the final representation of the source node ("dot").
        dropout: The dropout rate on the input of the GRU.
        message, aggregation: See `GatedRelationalConv`.
    """

    def __init__(
        self,
        num_relations: int,
        *,
        hidden_channels: int,
        attention_channels: int,
        num_layers: int,
        activation: str,
        root_init: str,
        residual: bool,
        concat: bool,
        readout: str,
        dropout: float = 0.0,
        message: str = "gated",
        aggregation: str = "sum",
    ) -> None:
        super().__init__(
            num_layers=num_layers,
            floats_per_node=ACTIVATIONS_PER_LAYER * hidden_channels + attention_channels,
        )
        self.hidden_channels = hidden_channels
        self.activation = activation
        self.residual = residual
        self.concat = concat
        self.dropout = dropout

        layers = [
            GatedRelationalConv(num_relations, hidden_channels, attention_channels, message, aggregation)
            for _ in range(num_layers)
        ]
        self.layers = nn.ModuleList(layers)
        self.has_fused_layers = all(layer.is_fused for layer in layers)
        self.gru = nn.GRUCell(hidden_channels, hidden_channels)
        self.root_embedding: nn.Embedding | None = None
        if root_init == "relation":
            self.root_embedding = nn.Embedding(2 * num_relations + 1, hidden_channels)
        self.readout: nn.Linear | None = None
        if readout == "linear":
            num_readout_states = num_layers + 1 if concat else 1
            self.readout = nn.Linear(num_readout_states * hidden_channels, 1, bias=False)

    def forward(self, batch: QueryBatch, candidate_embeddings: Tensor) -> Tensor:
        """Scores each candidate for each query, shape [num_queries, num_candidates].

        Args:
            batch: The result of `build_batch`.
            candidate_embeddings: Only its length, the number of candidates, is used.
        """
        readout_states = self._propagate_messages(batch)
        node_scores = self._compute_node_scores(batch, readout_states)  # [num_nodes]
        scores = node_scores.new_zeros(batch.num_queries, len(candidate_embeddings))
        return scores.index_put_((batch.layout.batch, batch.candidate_index), node_scores)

    def _propagate_messages(self, batch: QueryBatch) -> list[Tensor]:
        """Runs all layers and returns the states that the readout uses.

        Each has shape [num_reached_nodes, hidden_channels], where the reached nodes are a prefix of the
        layout's nodes that grows with each layer. The states of the other nodes are implicitly zero.
        """
        if self.root_embedding is None:
            node_states = self.gru.weight_ih.new_ones(batch.num_queries, self.hidden_channels)
        else:
            node_states = self.root_embedding(batch.relation)
        gru_hidden = node_states[:0]  # The GRU's hidden state starts at zero, also for the source nodes.

        readout_states = [node_states]
        for layer, edges in zip(self.layers, batch.layout.layers, strict=True):
            update = ACTIVATIONS[self.activation](layer(node_states, batch.relation, edges))
            if self.residual:
                update = update + pad_rows(node_states, len(update))
            # As in the reference implementation, a node whose update sums to zero gets a zero state.
            active_mask = update.detach().sum(dim=1) != 0
            gru_input = batch.apply_dropout(update, self.dropout)
            gru_hidden = gru_cell(gru_input, gru_hidden, active_mask, *self.gru.parameters())
            node_states = gru_hidden
            readout_states = [*readout_states, node_states] if self.concat else [node_states]
        return readout_states

    def _compute_node_scores(self, batch: QueryBatch, readout_states: list[Tensor]) -> Tensor:
        """Applies the readout as a sum of dot products, so that no state is padded or concatenated."""
        final_states = readout_states[-1]
        node_scores = final_states.new_zeros(len(final_states))
        for index, states in enumerate(readout_states):
            num_reached = len(states)
            if self.readout is None:
                # Node i is the source of query i, so `layout.batch` also indexes each node's source node.
                source_states = states.index_select(0, batch.layout.batch[:num_reached])
                dot_products = (states * source_states).sum(dim=1)
            else:
                start = index * self.hidden_channels
                dot_products = states @ self.readout.weight[0, start : start + self.hidden_channels]
            node_scores[:num_reached] += dot_products
        return node_scores
