"""The message-passing layer of `ProfileGNN` and `PaperPredictor`."""

from torch import Tensor, nn

from oneshot.models.predictor import reset_submodules
from oneshot.ops.gated_sum import GateInputs, aggregate_messages, compute_gates, gated_sum
from oneshot.ops.hop_layout import LayerEdges


class GatedRelationalConv(nn.Module):
    """The query-conditioned relational layer of Zhou et al., "Less is More" (ICLR 2024).

    For a query relation q, node states h and relation embeddings e, the output at node o is

        W * aggregate(message(x, r) for each edge (x, r, o)),

    and the gate of an edge is sigmoid(w . relu(A_s h_x + A_r e_r + A_q e_q + b) + c). The three projections
    are computed once for each node, relation and query, not for each edge. Only nodes that earlier layers
    have reached send messages.

    Args:
        num_relations: The number of relations, not counting inverses. The embedding table also has rows for
            the inverses and for the self-loop.
        hidden_channels: The size of node states and relation embeddings.
        attention_channels: The size of the gate's hidden layer.
        message: The message function. "gated" is gate * h_x * e_r; "redgnn" is gate * (h_x + e_r); "drum" is
            h_x * e_q; "nbfnet" is h_x * e_r, where e_r is a linear function of e_q.
        aggregation: "sum", "mean" or "max". Only "gated" with "sum" has a fused kernel; the other
            combinations allocate a tensor of shape [num_edges, hidden_channels].
    """

    def __init__(
        self,
        num_relations: int,
        hidden_channels: int,
        attention_channels: int,
        message: str = "gated",
        aggregation: str = "sum",
    ) -> None:
        super().__init__()
        self.message = message
        self.aggregation = aggregation
        num_edge_types = 2 * num_relations + 1
        self.relation_embedding = nn.Embedding(num_edge_types, hidden_channels)
        if message in ("gated", "redgnn"):
            self.node_key = nn.Linear(hidden_channels, attention_channels, bias=False)
            self.relation_key = nn.Linear(hidden_channels, attention_channels, bias=False)
            self.query_key = nn.Linear(hidden_channels, attention_channels)
            self.gate = nn.Linear(attention_channels, 1)
        elif message == "nbfnet":
            self.relation_projection = nn.Linear(hidden_channels, num_edge_types * hidden_channels)
        self.output_linear = nn.Linear(hidden_channels, hidden_channels, bias=False)

    def reset_parameters(self) -> None:
        """Reinitializes all parameters."""
        reset_submodules(self)

    @property
    def is_fused(self) -> bool:
        """Whether the layer avoids per-edge tensors on devices that have kernels."""
        return self.message == "gated" and self.aggregation == "sum"

    def forward(self, node_states: Tensor, query_relation: Tensor, edges: LayerEdges) -> Tensor:
        """Passes messages along `edges`.

        Args:
            node_states: The states of the nodes reached so far, shape [num_sources, hidden_channels].
            query_relation: Each query's relation id, counting inverses, shape [num_queries].
            edges: The edges of this layer.

        Returns:
            The transformed aggregate at each node, shape [edges.num_targets, hidden_channels].
        """
        query_embedding = self.relation_embedding(query_relation)  # [num_queries, hidden_channels]
        if self.is_fused:
            gate_inputs = self._project_gate_inputs(node_states, query_embedding)
            relation_table = self.relation_embedding.weight
            aggregated = gated_sum(node_states, relation_table, gate_inputs, edges)
        else:
            messages = self._compute_messages(node_states, query_embedding, edges)
            if edges.weight is not None:
                messages = messages * edges.weight[:, None]
            aggregated = aggregate_messages(messages, edges, self.aggregation)
        return self.output_linear(aggregated)

    def _compute_messages(self, node_states: Tensor, query_embedding: Tensor, edges: LayerEdges) -> Tensor:
        """Computes the message of each edge, shape [num_edges, hidden_channels]."""
        relation_table = self.relation_embedding.weight
        source_states = node_states.index_select(0, edges.source)
        if self.message == "drum":
            return source_states * query_embedding.index_select(0, edges.edge_batch)
        if self.message == "nbfnet":
            num_edge_types, hidden_channels = relation_table.shape
            # One relation table per query: [num_queries * num_edge_types, hidden_channels]
            query_tables = self.relation_projection(query_embedding).view(-1, hidden_channels)
            table_rows = edges.edge_batch * num_edge_types + edges.relation
            return source_states * query_tables.index_select(0, table_rows)

        edge_embeddings = relation_table.index_select(0, edges.relation)
        gates = compute_gates(self._project_gate_inputs(node_states, query_embedding), edges)
        if self.message == "gated":
            return gates * (source_states * edge_embeddings)
        return gates * (source_states + edge_embeddings)

    def _project_gate_inputs(self, node_states: Tensor, query_embedding: Tensor) -> GateInputs:
        """Projects each node, relation and query to `attention_channels`."""
        return GateInputs(
            node_key=self.node_key(node_states),
            relation_key=self.relation_key(self.relation_embedding.weight),
            query_key=self.query_key(query_embedding),
            attention=self.gate.weight,
            bias=self.gate.bias,
        )
