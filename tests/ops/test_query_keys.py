"""Packing of (entity, relation, answer) rows into sort keys."""

import numpy as np

from oneshot.ops.query_keys import pack_query_keys


def test_pack_query_keys_widens_int32_and_preserves_inputs():
    ids = np.array([2_000_000], np.int32)
    assert pack_query_keys(ids, np.array([5]), ids, 6, 3_000_000).tolist() == [
        12_000_005 * 3_000_000 + 2_000_000
    ]
    entity = np.array([1], np.int64)
    pack_query_keys(entity, entity, entity, 6, 10)
    assert entity.tolist() == [1]
