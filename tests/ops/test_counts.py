import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from oneshot.ops.counts import count_cells, counting_argsort


@given(keys=st.lists(st.integers(0, 6)))
def test_counting_argsort_matches_stable_argsort(keys):
    keys = np.array(keys, np.int32)
    assert counting_argsort(keys, 7).tolist() == np.argsort(keys, kind="stable").tolist()


@given(keys=st.lists(st.integers(0, 11)))
def test_count_cells_matches_bincount(keys):
    keys = np.array(keys, np.int64)
    expected = np.bincount(keys, minlength=12).reshape(3, 4)
    assert count_cells(keys, (3, 4)).toarray().tolist() == expected.tolist()
