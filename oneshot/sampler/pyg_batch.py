"""Converting sampled subgraphs to PyG objects."""

from typing import Any

import numpy as np
from torch import Tensor
from torch_geometric.data import Batch, Data

from oneshot.ops.subgraph import SubgraphBatch


class RootedData(Data):
    """A subgraph with a `root` attribute, which batching increments like a node index."""

    def __inc__(self, key: str, value: Any, *args: Any, **kwargs: Any) -> Any:
        if key == "root":
            return self.num_nodes
        return super().__inc__(key, value, *args, **kwargs)


def to_pyg_batch(subgraphs: SubgraphBatch, edge_type: Tensor | None) -> Batch:
    """Converts `subgraphs` to a PyG `Batch`.

    Args:
        subgraphs: The subgraphs to convert.
        edge_type: The relation of every edge of the full graph, shape [E], or None if there are no relations.
    """
    node_counts = np.diff(subgraphs.node_ptr).tolist()
    edge_counts = np.diff(subgraphs.edge_ptr).tolist()
    fields = {
        "edge_index": subgraphs.edge_index.long().split(edge_counts, dim=1),
        "n_id": subgraphs.n_id.split(node_counts),
        "e_id": subgraphs.e_id.split(edge_counts),
        "ppr": subgraphs.ppr.split(node_counts),
        "root": subgraphs.root.split(1),
        "num_nodes": node_counts,
    }
    if edge_type is not None:
        fields["edge_type"] = edge_type[subgraphs.e_id].split(edge_counts)
    data_list = [
        RootedData(**{name: values[graph] for name, values in fields.items()})
        for graph in range(len(subgraphs))
    ]
    return Batch.from_data_list(data_list)
