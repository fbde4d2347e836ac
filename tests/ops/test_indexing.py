import numpy as np
import pytest
import torch

from oneshot.ops.indexing import build_column_index, expand_ranges, flatten_id_lists, get_unique_ids
from oneshot.runtime.device import CPU


@pytest.mark.parametrize("make_array", [np.array, torch.tensor])
def test_expand_ranges_skips_empty_ranges(make_array):
    range_index, values = expand_ranges(make_array([4, 0, 1]), make_array([6, 0, 2]))
    assert range_index.tolist() == [0, 0, 2]
    assert values.tolist() == [4, 5, 1]


def test_flatten_id_lists_pairs_ids_with_list_index():
    list_index, ids = flatten_id_lists([np.array([7, 3]), np.array([], int), np.array([5])], CPU)
    assert list_index.tolist() == [0, 0, 2]
    assert ids.tolist() == [7, 3, 5]


def test_build_column_index_inverts_unique_ids():
    candidate_ids = get_unique_ids(9, torch.tensor([[7, 3], [3, 0]]), torch.tensor([5], dtype=torch.int32))
    assert candidate_ids.tolist() == [0, 3, 5, 7]
    assert build_column_index(candidate_ids, 9)[candidate_ids].tolist() == [0, 1, 2, 3]
