"""A thread pool for independent tasks, sized by PyTorch's thread count."""

import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch

Task = TypeVar("Task")
Result = TypeVar("Result")


class locked_cached_property(Generic[Result]):
    """A `functools.cached_property` that is computed only once, even under concurrent access.

    Use it for large indexes that tasks share. The standard decorator lets each thread build its own copy.
    """

    def __init__(self, getter: Callable[[Any], Result]) -> None:
        self._getter = getter
        self._lock = threading.RLock()
        self.__doc__ = getter.__doc__

    def __get__(self, instance: Any, _: type | None = None) -> Result:
        if instance is None:
            return self  # type: ignore[return-value]
        name = self._getter.__name__
        with self._lock:
            if name not in vars(instance):
                vars(instance)[name] = self._getter(instance)
            return vars(instance)[name]


def call_in_parallel(*functions: Callable[[], Any]) -> list[Any]:
    """Calls the first of `functions` on this thread and the others in the pool, and returns all results.

    Only the first may use a GPU, because the current device is a state of the thread.
    """
    num_threads = torch.get_num_threads()
    if num_threads == 1:
        return [function() for function in functions]
    futures = list(map(_get_thread_pool(num_threads, os.getpid()).submit, functions[1:]))
    return [functions[0](), *(future.result() for future in futures)]


def parallel_map(function: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
    """Calls `function` on each task in the thread pool, and returns the results in order.

    Inside a task, PyTorch and nested calls use one thread, so the cores are never oversubscribed.
    """
    num_threads = torch.get_num_threads()
    if num_threads == 1 or len(tasks) <= 1:
        return [function(task) for task in tasks]
    return list(_get_thread_pool(num_threads, os.getpid()).map(function, tasks))


def run_single_threaded(function: Callable[[], Result]) -> Result:
    """Calls `function` with PyTorch limited to one thread, and returns its result.

    Use it for small work between parallel tasks: after an operation, PyTorch's intra-op threads busy-wait
    for some time, and compete with the thread pool for the cores.
    """
    num_threads = torch.get_num_threads()
    if num_threads == 1:
        return function()
    return _get_thread_pool(num_threads, os.getpid()).submit(function).result()


@contextmanager
def use_num_threads(num_threads: int) -> Iterator[None]:
    """Sets PyTorch's thread count within the context."""
    previous_num_threads = torch.get_num_threads()
    if num_threads == previous_num_threads:
        yield
        return
    torch.set_num_threads(num_threads)
    try:
        yield
    finally:
        torch.set_num_threads(previous_num_threads)


@functools.cache
def _get_thread_pool(num_threads: int, process_id: int) -> ThreadPoolExecutor:
    """Returns the pool of one process. `process_id` is in the cache key because a fork copies no threads."""
    all_started = threading.Barrier(num_threads)

    def initialize_worker(_: int) -> None:
        # A thread's first call overwrites its setting with the process default, so make that call first.
        torch.get_num_threads()
        torch.set_num_threads(1)
        all_started.wait()  # Keeps this worker busy, so that each worker runs exactly one of these tasks.

    pool = ThreadPoolExecutor(num_threads, thread_name_prefix="oneshot")
    list(pool.map(initialize_worker, range(num_threads)))
    torch.set_num_threads(num_threads)  # The workers' calls also changed the default for new threads.
    return pool
