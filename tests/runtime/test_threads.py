import time
from concurrent.futures import ThreadPoolExecutor

import torch

from oneshot.runtime.threads import locked_cached_property, parallel_map, use_num_threads


def test_parallel_map_runs_tasks_single_threaded_and_preserves_thread_count():
    initial_num_threads = torch.get_num_threads()
    with use_num_threads(3):
        results = parallel_map(lambda task: (task, torch.get_num_threads()), range(7))
        assert results == [(task, 1) for task in range(7)]
        assert torch.get_num_threads() == 3
        with ThreadPoolExecutor(1) as new_pool:
            assert new_pool.submit(torch.get_num_threads).result() == 3
    assert torch.get_num_threads() == initial_num_threads


def test_locked_cached_property_is_computed_once_under_concurrent_access():
    class Graph:
        @locked_cached_property
        def index(self):
            time.sleep(0.05)
            return object()

    graph = Graph()
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: graph.index, range(4)))) == 1
    assert Graph().index is not graph.index
