import numpy as np
import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, InMemoryDataset

from oneshot.data import load_dataset
from oneshot.errors import OneshotError

NUM_NODES = 12
TRIPLES = np.array([(i, step % 2, (i + step) % NUM_NODES) for step in range(1, 6) for i in range(NUM_NODES)])
EDGE_IDS = torch.arange(len(TRIPLES))
MASKS = {
    "train_mask": EDGE_IDS < 50,
    "val_mask": (EDGE_IDS >= 50) & (EDGE_IDS < 55),
    "test_mask": EDGE_IDS >= 55,
}
NODE_MASK = torch.arange(NUM_NODES) < 4


def load_data(num_nodes=NUM_NODES, **masks):
    edge_index = torch.tensor(TRIPLES[:, ::2].T)
    edge_type = torch.tensor(TRIPLES[:, 1])
    return load_dataset(Data(edge_index=edge_index, edge_type=edge_type, num_nodes=num_nodes, **masks))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float32])
@pytest.mark.parametrize("attributes", [list(MASKS), ["val_mask", "test_mask"]])
def test_masks_define_splits(dtype, attributes):
    graph = load_data(**{attribute: MASKS[attribute].to(dtype) for attribute in attributes})
    assert graph.train.tolist() == TRIPLES[:50].tolist()
    assert graph.valid.tolist() == TRIPLES[50:55].tolist()
    assert graph.test.tolist() == TRIPLES[55:].tolist()
    assert graph.generated_splits == ()


@pytest.mark.parametrize(
    ("attribute", "provided", "generated"), [("test_mask", "test", "valid"), ("val_mask", "valid", "test")]
)
def test_single_held_out_mask_is_excluded_from_train(attribute, provided, generated):
    mask = MASKS[attribute].numpy()
    graph = load_data(**{attribute: MASKS[attribute]})
    assert getattr(graph, provided).tolist() == TRIPLES[mask].tolist()
    assert sorted(graph.train.tolist() + getattr(graph, generated).tolist()) == sorted(
        TRIPLES[~mask].tolist()
    )
    assert graph.generated_splits == (generated,)


def test_empty_mask_and_unassigned_edges_are_reported():
    graph = load_data(**MASKS | {"val_mask": EDGE_IDS < 0})
    assert graph.notes[:2] == (
        "Dropped 5 edges that no mask selects.",
        "val_mask selects no edge, so the valid split is generated.",
    )
    assert sorted(graph.train.tolist() + graph.valid.tolist()) == sorted(TRIPLES[:50].tolist())


@pytest.mark.parametrize("mask", [NODE_MASK, NODE_MASK.byte(), NODE_MASK[:, None].repeat(1, 20)])
def test_node_masks_are_ignored_with_note(mask):
    graph = load_data(train_mask=mask, test_mask=mask)
    assert graph.has_same_data(load_data())
    assert graph.notes[0].startswith("Ignored 2 node masks: train_mask, test_mask.")


def test_edge_mask_is_used_together_with_node_mask():
    graph = load_data(train_mask=NODE_MASK, test_mask=MASKS["test_mask"])
    assert graph.has_same_data(load_data(test_mask=MASKS["test_mask"]))


def test_masks_select_edges_when_num_nodes_equals_num_edges():
    graph = load_data(num_nodes=len(TRIPLES), **MASKS)
    assert graph.test.tolist() == TRIPLES[55:].tolist()
    assert "read as edge masks: train_mask, val_mask, test_mask" in graph.notes[0]


def test_masks_are_ignored_when_all_are_empty():
    assert load_data(train_mask=EDGE_IDS < 0).has_same_data(load_data())


@pytest.mark.parametrize(
    ("masks", "num_train"),
    [
        pytest.param(MASKS | {"train_mask": EDGE_IDS < 52}, 52, id="overlapping"),
        pytest.param(MASKS | {"val_mask": EDGE_IDS < 55, "test_mask": EDGE_IDS < 60}, 50, id="cumulative"),
        pytest.param({"val_mask": MASKS["val_mask"], "test_mask": EDGE_IDS >= 50}, 50, id="no_train_mask"),
    ],
)
def test_edge_in_several_masks_stays_only_in_first_split(masks, num_train):
    graph = load_data(**masks)
    assert graph.train.tolist() == TRIPLES[:num_train].tolist()
    assert graph.valid.tolist() == TRIPLES[num_train:55].tolist()
    assert graph.test.tolist() == TRIPLES[55:].tolist()
    assert any("also found in" in note for note in graph.notes)


def test_misnamed_mask_is_ignored_when_standard_mask_exists():
    assert load_data(**MASKS, train_val_mask=EDGE_IDS < 55).has_same_data(load_data(**MASKS))


@pytest.mark.parametrize("values", [NODE_MASK, 0.1])
def test_misnamed_mask_is_ignored_without_one_entry_per_edge(values):
    assert load_data(valid_mask=values).has_same_data(load_data())


def test_unrelated_masks_are_ignored():
    graph = load_data(**MASKS, edge_mask=EDGE_IDS < 3, value_mask=EDGE_IDS < 3)
    assert graph.train.tolist() == TRIPLES[:50].tolist()


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"test_mask": EDGE_IDS[55:]}, r"test_mask must have one entry per edge, shape \[60\], got \[5\]"),
        ({"test_mask": MASKS["test_mask"][:, None]}, r"got \[60, 1\]"),
        ({"test_mask": EDGE_IDS[-NUM_NODES:]}, "must contain only 0 and 1, or booleans, got 48"),
        ({"test_mask": EDGE_IDS}, "test_mask must contain only 0 and 1, or booleans, got 2"),
        ({"test_mask": torch.full((60,), torch.nan)}, "got nan"),
        ({"test_mask": ["yes"] * 60}, "test_mask must have a bool or numeric dtype"),
        ({"test_mask": MASKS["test_mask"].to_sparse()}, "test_mask must be a dense array"),
        (MASKS | {"train_mask": EDGE_IDS < 55}, "Every valid triple of graph is also in train"),
        (MASKS | {"train_mask": EDGE_IDS < 0}, "train_mask selects no edge"),
        ({"test_mask": EDGE_IDS >= 0}, "every edge is in val_mask or test_mask"),
        ({"valid_mask": MASKS["val_mask"]}, "attribute valid_mask"),
        ({"edge_test_mask": MASKS["test_mask"]}, "attribute edge_test_mask"),
        ({"test_mask": NODE_MASK, "edge_test_mask": MASKS["test_mask"]}, "attribute edge_test_mask"),
        ({"train_mask": MASKS["train_mask"], "dev_mask": MASKS["val_mask"].tolist()}, "named val_mask"),
    ],
)
def test_malformed_or_misnamed_mask_is_rejected(attributes, message):
    with pytest.raises(OneshotError, match=message):
        load_data(**attributes)


SPLIT_TRIPLES = {"train": TRIPLES[:50], "valid": TRIPLES[50:55], "test": TRIPLES[55:]}


def create_edge_attributes(triples, prefix=""):
    return {
        f"{prefix}edge_index": torch.tensor(triples[:, ::2].T),
        f"{prefix}edge_type": torch.tensor(triples[:, 1]),
    }


def create_dataset(*data_list):
    dataset = InMemoryDataset()
    dataset.data, dataset.slices = dataset.collate(list(data_list))
    return dataset


def assert_splits_match(graph):
    assert (graph.num_entities, graph.num_relations, graph.generated_splits) == (15, 2, ())
    for split, triples in SPLIT_TRIPLES.items():
        assert getattr(graph, split).tolist() == triples.tolist()


@pytest.mark.parametrize("wrap", [lambda data: data, create_dataset], ids=["Data", "dataset"])
def test_one_data_for_each_split_defines_splits(wrap):
    train, valid, test = (
        wrap(Data(**create_edge_attributes(triples), num_nodes=15)) for triples in SPLIT_TRIPLES.values()
    )
    assert_splits_match(load_dataset((train, valid, test)))
    assert_splits_match(load_dataset(train, valid=valid, test=test))


def test_split_edge_attributes_replace_edge_index_with_inverses():
    train = SPLIT_TRIPLES["train"]
    attributes = create_edge_attributes(np.concatenate([train, train[:, ::-1] + [0, 2, 0]]))
    for split, triples in SPLIT_TRIPLES.items():
        attributes |= create_edge_attributes(triples, f"{split}_")
    assert_splits_match(load_dataset(create_dataset(Data(**attributes, num_nodes=15))))


def test_edge_index_sparse_size_gives_num_entities():
    edge_index = EdgeIndex(torch.tensor(TRIPLES[:, ::2].T).contiguous(), sparse_size=(20, 20))
    assert load_dataset(Data(edge_index=edge_index)).num_entities == 20


def test_ambiguous_pyg_splits_are_rejected():
    train = create_edge_attributes(SPLIT_TRIPLES["train"])
    test = Data(**create_edge_attributes(SPLIT_TRIPLES["test"]))
    test_attributes = create_edge_attributes(SPLIT_TRIPLES["test"], "test_")
    for source, test_source, message in (
        ((Data(**train), test), None, r"exactly \(train, valid, test\), got 2"),
        (create_dataset(Data(**train, num_nodes=12), Data(**train, num_nodes=12)), None, "one graph, got 2"),
        (Data(**train), "test.txt", "test must be a Data"),
        (Data(**train, **test_attributes), test, "its own held-out edges"),
        (Data(**train, val_mask=MASKS["train_mask"][10:]), test, "as masks"),
        (Data(**train, test_edge_index=test.edge_index), None, "needs a test_edge_type"),
        (Data(**train), Data(edge_index=test.edge_index), "test Data .* edge_type"),
        (Data(**train), Data(**train, edge_label_index=test.edge_index), "has edge_label_index"),
    ):
        with pytest.raises(OneshotError, match=message):
            load_dataset(source, test=test_source)
