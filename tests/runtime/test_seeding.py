import numpy as np

from oneshot.runtime.seeding import RandomStream, create_rng


def test_random_stream_values_are_stable():
    """A resumed run must draw the same numbers as the version that started it."""
    assert {stream.name: stream.value for stream in RandomStream} == {
        "EDGE_MASKING": 0,
        "QUERY_ORDER": 1,
        "TRAINING_STEP": 2,
        "COMPLEX_PRETRAINING": 3,
        "RULE_MINING": 4,
        "HIERARCHY": 5,
        "COLD_START": 6,
    }


def test_create_rng_uses_seed_stream_and_counters_in_order():
    expected = np.random.default_rng([7, 2, 30, 16]).random()
    assert create_rng(7, RandomStream.TRAINING_STEP, 30, 16).random() == expected
