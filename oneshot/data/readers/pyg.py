"""Reading PyTorch Geometric `Data` objects. It uses only attributes, so PyG is not imported."""

import re
from collections.abc import Collection, Mapping, Sized
from typing import Any

import numpy as np

from oneshot.data.graph import SPLITS, KnowledgeGraph
from oneshot.data.graph_builder import build_graph
from oneshot.data.limits import check_graph_size
from oneshot.data.vocabulary import Vocabulary
from oneshot.errors import OneshotError
from oneshot.formatting import format_count

_MASK_ATTRIBUTES = {"train": "train_mask", "valid": "val_mask", "test": "test_mask"}
# The prefixes of the attributes that hold one split each, as in `RelLinkPredDataset`.
_SPLIT_PREFIXES = {"train_": "train", "valid_": "valid", "val_": "valid", "test_": "test"}
# A `Data` with one of these has the message-passing graph in `edge_index`, and its own split elsewhere.
_SUPERVISION_ATTRIBUTES = ("edge_label_index", "pos_edge_label_index", "target_edge_index")
# For each split, matches the attribute names that mention it and a mask, such as valid_mask.
_SPLIT_MASK_PATTERNS = {
    split: re.compile(rf"(?=.*mask)(.*_)?({words})(_.*|masks?)?", re.IGNORECASE)
    for split, words in (
        ("train", "train|training"),
        ("valid", "val|valid|validation|dev"),
        ("test", "test|testing"),
    )
}


def is_pyg_source(source: Any) -> bool:
    """Returns whether `source` is a `Data`, a PyG dataset, or a list or tuple of those."""
    if isinstance(source, list | tuple) and source:
        source = source[0]
    if hasattr(type(source), "iloc"):  # The columns of a DataFrame are attributes too.
        return False
    return _is_dataset(source) or any(
        getattr(source, attribute, None) is not None for attribute in ("edge_index", "train_edge_index")
    )


def read_pyg_data(source: Any, held_out_sources: Mapping[str, Any] | None = None) -> KnowledgeGraph:
    """Builds a graph that keeps the ids of `source`. The name of each id is its decimal string.

    A `Data` has `edge_index`, shape [2, num_edges]. Without `edge_type` there is one relation. Its split is
    given by the edge masks `train_mask`, `val_mask` and `test_mask`, or by `train_edge_index` and its
    siblings. Without `train_mask`, the training triples are the edges in no other mask.

    Args:
        source: A `Data`, a dataset of one `Data`, or a sequence of three of those: train, valid and test.
        held_out_sources: A `Data` or a dataset under the keys "valid" and "test", with the ids of `source`.

    Raises:
        OneshotError: The ids are invalid, a mask is malformed or misnamed, or a split is given twice.
    """
    data_by_split = _collect_data_objects(source, held_out_sources or {})
    data = data_by_split["train"]
    splits = {
        split: _read_triples(split_data) for split, split_data in data_by_split.items() if split != "train"
    }
    prefixes = {"train": ""}
    for prefix, split in _SPLIT_PREFIXES.items():
        if getattr(data, f"{prefix}edge_index", None) is not None:
            prefixes[split] = prefix
    if splits.keys() & prefixes.keys():
        raise OneshotError("The Data has its own held-out edges, so valid and test cannot be passed too.")
    splits |= {split: _read_triples(data, prefix) for split, prefix in prefixes.items()}
    splits = {split: splits[split] for split in SPLITS if split in splits}

    max_node_id = max(triples[:, ::2].max() for triples in splits.values())
    num_nodes = max(map(_get_declared_num_nodes, data_by_split.values())) or int(max_node_id) + 1
    if max_node_id >= num_nodes:
        raise OneshotError(f"edge_index holds the id {max_node_id}, but num_nodes is only {num_nodes}.")
    num_relations = int(max(triples[:, 1].max() for triples in splits.values())) + 1
    check_graph_size("The Data", num_nodes, num_relations, sum(map(len, splits.values())))

    if prefixes["train"]:  # Masks refer to edge_index, which may hold added inverse edges.
        notes = [f"Read {', '.join(f'{prefix}edge_index' for prefix in prefixes.values())}, not edge_index."]
    else:
        num_edges = len(splits["train"])
        masks, notes = _read_edge_masks(data, num_edges, num_nodes)
        _check_mask_names(_get_attributes(data), masks.keys(), num_edges, num_nodes)
        if masks and len(splits) > 1:
            raise OneshotError(
                "The Data gives its split as masks, so it cannot have other held-out edges too."
            )
        mask_splits, split_notes = _split_by_masks(splits["train"], masks)
        splits |= mask_splits
        notes += split_notes
    vocabulary = Vocabulary(list(map(str, range(num_nodes))), list(map(str, range(num_relations))))
    return build_graph("graph", vocabulary, splits, notes)


def _is_dataset(source: Any) -> bool:
    return isinstance(source, Sized) and hasattr(type(source), "processed_paths")


def _collect_data_objects(source: Any, held_out_sources: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `Data` of train, and of each other split that has its own."""
    sources = {"train": source, **held_out_sources}
    if isinstance(source, list | tuple):
        if len(source) != len(SPLITS) or held_out_sources:
            raise OneshotError(
                f"A sequence of Data must be exactly (train, valid, test), got {len(source)} items"
                f"{' and separate held-out splits' if held_out_sources else ''}."
            )
        sources = dict(zip(SPLITS, source, strict=True))
    data_by_split: dict[str, Any] = {}
    for split, data in sources.items():
        if _is_dataset(data):
            if len(data) != 1:
                raise OneshotError(
                    f"The {split} dataset must have one graph, got {len(data):,}. Pass one Data."
                )
            data = data[0]
        if isinstance(data, list | tuple) or not is_pyg_source(data):
            raise OneshotError(
                f"{split} must be a Data like the training graph, got a {type(data).__name__}."
            )
        for attribute in _SUPERVISION_ATTRIBUTES:
            if len(sources) > 1 and split != "train" and getattr(data, attribute, None) is not None:
                raise OneshotError(
                    f"The {split} Data has {attribute}, so its edge_index is not the {split} split. "
                    "Pass a Data whose edge_index and edge_type are only the true held-out edges."
                )
        if data_by_split and _has_edge_types(data) != _has_edge_types(data_by_split["train"]):
            raise OneshotError(f"The {split} Data and the train Data must both have edge_type, or neither.")
        data_by_split[split] = data
    return data_by_split


def _has_edge_types(data: Any) -> bool:
    return any(getattr(data, attribute, None) is not None for attribute in ("edge_type", "train_edge_type"))


def _get_attributes(data: Any) -> Mapping[str, Any]:
    """Returns the stored attributes. PyG may warn if it has to infer one, such as `num_nodes`."""
    return data.to_dict() if hasattr(data, "to_dict") else vars(data)


def _get_declared_num_nodes(data: Any) -> int:
    """Returns the number of nodes from `num_nodes`, `x` or the size of an `EdgeIndex`, or else 0."""
    attributes = _get_attributes(data)
    edge_index: Any = attributes.get("edge_index")
    sparse_size = edge_index.sparse_size() if hasattr(edge_index, "sparse_size") else ()
    num_nodes = attributes.get("num_nodes") or len(attributes.get("x", ()))
    return int(num_nodes or max(filter(None, sparse_size), default=0))


def _read_triples(data: Any, prefix: str = "") -> np.ndarray:
    """Validates the attributes `edge_index` and `edge_type` with `prefix`, and returns [num_edges, 3] ids."""
    index_attribute = f"{prefix}edge_index"
    type_attribute = f"{prefix}edge_type"
    edge_index = _to_numpy(getattr(data, index_attribute, None))
    if edge_index.ndim != 2 or len(edge_index) != 2 or not edge_index.size:
        raise OneshotError(
            f"{index_attribute} must have the shape [2, num_edges] with num_edges > 0, "
            f"got {list(edge_index.shape)}."
        )
    if getattr(data, type_attribute, None) is not None:
        edge_type = _to_numpy(getattr(data, type_attribute))
    elif _has_edge_types(data):
        raise OneshotError(f"The Data has edge types, so {index_attribute} needs a {type_attribute}.")
    else:
        edge_type = np.zeros_like(edge_index[0])
    if edge_type.shape != edge_index[0].shape:
        raise OneshotError(
            f"{type_attribute} must have the shape [{edge_index.shape[1]}], got {list(edge_type.shape)}."
        )
    for attribute, ids in ((index_attribute, edge_index), (type_attribute, edge_type)):
        if ids.dtype.kind not in "iu" or ids.min() < 0:
            raise OneshotError(
                f"{attribute} must hold non-negative integers, got {ids.dtype} with minimum {ids.min()}."
            )
    return np.stack([edge_index[0], edge_type, edge_index[1]], axis=1).astype(np.int64)


def _read_edge_masks(data: Any, num_edges: int, num_nodes: int) -> tuple[dict[str, np.ndarray], list[str]]:
    """Returns a bool mask of shape [num_edges] for each split that has an edge mask, and the load notes."""
    edge_masks = {}
    node_mask_names = []
    for split, attribute in _MASK_ATTRIBUTES.items():
        values = getattr(data, attribute, None)
        if values is None:
            continue
        mask = _read_mask(attribute, values, num_edges, num_nodes)
        if _is_node_mask(mask.shape, num_edges, num_nodes):
            node_mask_names.append(attribute)
        else:
            edge_masks[split] = mask

    notes = []
    if node_mask_names:
        node_masks = format_count(len(node_mask_names), "node mask")
        notes.append(f"Ignored {node_masks}: {', '.join(node_mask_names)}. Only edge masks define the split.")
    if edge_masks and num_edges == num_nodes:
        edge_mask_names = ", ".join(_MASK_ATTRIBUTES[split] for split in edge_masks)
        notes.append(
            f"num_nodes and the number of edges are both {num_edges:,}, so these masks are read as edge "
            f"masks: {edge_mask_names}. Delete any that is a node mask."
        )
    return edge_masks, notes


def _is_node_mask(shape: tuple[int, ...], num_edges: int, num_nodes: int) -> bool:
    """Returns whether `shape` is [num_nodes] or [num_nodes, k], and is not the shape of an edge mask."""
    return shape != (num_edges,) and len(shape) in (1, 2) and shape[0] == num_nodes


def _check_mask_names(
    attributes: Mapping[str, Any], masked_splits: Collection[str], num_edges: int, num_nodes: int
) -> None:
    """Rejects a misnamed edge mask for a split not in `masked_splits`. Its edges could leak into training."""
    for split, pattern in _SPLIT_MASK_PATTERNS.items():
        if split in masked_splits:
            continue
        for attribute, values in attributes.items():
            if attribute in _MASK_ATTRIBUTES.values() or not pattern.fullmatch(attribute):
                continue
            shape = (len(values),) if isinstance(values, list | tuple) else getattr(values, "shape", ())
            if shape[:1] == (num_edges,) and not _is_node_mask(shape, num_edges, num_nodes):
                raise OneshotError(
                    f"The Data has the attribute {attribute} with one entry per edge, but the edge mask of "
                    f"the {split} split must be named {_MASK_ATTRIBUTES[split]}. Rename or delete it."
                )


def _read_mask(attribute: str, values: Any, num_edges: int, num_nodes: int) -> np.ndarray:
    """Validates the `values` of the edge mask or node mask named `attribute`, and returns them as bool."""
    try:
        mask = _to_numpy(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise OneshotError(f"{attribute} must be a dense array of shape [{num_edges}]: {error}") from error
    if mask.shape != (num_edges,) and not _is_node_mask(mask.shape, num_edges, num_nodes):
        raise OneshotError(
            f"{attribute} must have one entry per edge, shape [{num_edges}], got {list(mask.shape)}. "
            f"It is not a node mask either, because num_nodes is {num_nodes}."
        )
    if mask.dtype.kind not in "biuf":
        raise OneshotError(f"{attribute} must have a bool or numeric dtype, got {mask.dtype}.")
    invalid_values = mask[(mask != 0) & (mask != 1)]
    if invalid_values.size:
        raise OneshotError(f"{attribute} must contain only 0 and 1, or booleans, got {invalid_values[0]}.")
    return mask.astype(bool)


def _split_by_masks(
    triples: np.ndarray, masks: dict[str, np.ndarray]
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Selects the triples of each split.

    Masks may overlap: `build_graph` keeps a triple only in the first of train, valid and test that has it.

    Args:
        triples: Head, relation and tail ids, shape [num_edges, 3].
        masks: A bool mask of shape [num_edges] for each split that has one.

    Returns:
        The triples of each non-empty split, with "train" first, and notes for the loading summary.
    """
    if not any(mask.any() for mask in masks.values()):
        return {"train": triples}, ["No mask selects an edge, so the masks are ignored."] if masks else []
    unassigned = ~np.logical_or.reduce(list(masks.values()))
    unassigned_edges = format_count(int(unassigned.sum()), "edge")
    train_mask = masks.get("train", unassigned)
    if not train_mask.any():
        cause = "train_mask selects no edge" if "train" in masks else "every edge is in val_mask or test_mask"
        raise OneshotError(f"The Data must have at least one training edge, but {cause}.")

    notes = []
    if "train" not in masks:
        notes.append(f"There is no train_mask, so train is the {unassigned_edges} in no other mask.")
    elif unassigned.any():
        notes.append(f"Dropped {unassigned_edges} that no mask selects.")
    splits = {"train": triples[train_mask]}
    for split, mask in masks.items():
        if not mask.any():
            notes.append(f"{_MASK_ATTRIBUTES[split]} selects no edge, so the {split} split is generated.")
        elif split != "train":
            splits[split] = triples[mask]
    return splits, notes


def _to_numpy(values: Any) -> np.ndarray:
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
