"""`PaperPredictor` in plain PyG, with one message per edge: the reference of tests and benchmarks."""

import torch
from torch import Tensor
from torch_geometric.data import Batch
from torch_geometric.utils import scatter

from oneshot.models.paper_predictor import ACTIVATIONS, PaperPredictor
from oneshot.models.relational_conv import GatedRelationalConv


def compute_per_edge_messages(
    conv: GatedRelationalConv,
    node_states: Tensor,
    query_relation: Tensor,
    edges: tuple[Tensor, ...],
    batch: Tensor,
) -> Tensor:
    """Computes the output of `conv` without its fused kernel.

    Args:
        conv: A layer with gated messages and sum aggregation.
        node_states: Shape [num_nodes, hidden_channels].
        query_relation: Each query's relation id, shape [num_queries].
        edges: The source node, relation id and target node of each edge, each of shape [num_edges].
        batch: The query of each node, shape [num_nodes].

    Returns:
        Shape [num_nodes, hidden_channels].
    """
    source, edge_type, target = edges
    # PyG's `MessagePassing` uses `index_select` too. Plain indexing has a much slower backward pass.
    source_states = node_states.index_select(0, source)
    edge_embeddings = conv.relation_embedding(edge_type)
    query_embeddings = conv.relation_embedding(query_relation).index_select(0, batch[source])
    keys = (
        conv.node_key(source_states) + conv.relation_key(edge_embeddings) + conv.query_key(query_embeddings)
    )
    gates = conv.gate(keys.relu()).sigmoid()
    messages = gates * source_states * edge_embeddings
    return conv.output_linear(scatter(messages, target, dim=0, dim_size=len(batch)))


def compute_per_edge_scores(
    model: PaperPredictor, batch: Batch, query_relation: Tensor, num_entities: int
) -> Tensor:
    """Computes the scores of `model` without its kernels and without the hop layout.

    Args:
        model: The model whose weights are used.
        batch: The result of calling a `PPRSampler` on the source entities.
        query_relation: Each query's relation id, shape [num_queries].
        num_entities: The number of entities in the whole graph.

    Returns:
        Shape [num_queries, num_entities].
    """
    # Add the inverse of each edge, and a self-loop at each node.
    num_relations = model.layers[0].relation_embedding.num_embeddings // 2
    nodes = torch.arange(batch.num_nodes, device=query_relation.device)
    source = torch.cat([*batch.edge_index, nodes])
    target = torch.cat([*batch.edge_index.flip(0), nodes])
    self_loop_type = torch.full_like(nodes, 2 * num_relations)
    edge_type = torch.cat([batch.edge_type, batch.edge_type + num_relations, self_loop_type])
    edges = (source, edge_type, target)

    gru_hidden = model.gru.weight_ih.new_zeros(batch.num_nodes, model.hidden_channels)
    if model.root_embedding is None:
        root_state = gru_hidden.new_ones(model.hidden_channels)
    else:
        root_state = model.root_embedding(query_relation)
    states = [gru_hidden.index_put((batch.root,), root_state)]
    for conv in model.layers:
        update = compute_per_edge_messages(conv, states[-1], query_relation, edges, batch.batch)
        update = ACTIVATIONS[model.activation](update)
        if model.residual:
            update = update + states[-1]
        active_mask = update.sum(dim=1, keepdim=True) != 0
        gru_hidden = model.gru(update, gru_hidden) * active_mask
        states.append(gru_hidden)

    final_states = torch.cat(states, dim=1) if model.concat else states[-1]
    if model.readout is None:
        root_states = final_states.index_select(0, batch.root[batch.batch])
        node_scores = (final_states * root_states).sum(dim=1)
    else:
        node_scores = model.readout(final_states)[:, 0]
    scores = node_scores.new_zeros(len(query_relation), num_entities)
    return scores.index_put((batch.batch, batch.n_id), node_scores)
