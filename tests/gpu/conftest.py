"""These tests run the GPU code on a simulated device, and need a process of their own: pytest tests/gpu"""

import importlib.util
import os

import pytest

os.environ["TRITON_INTERPRET"] = "1"  # This must precede the first import of Triton.


@pytest.fixture(autouse=True, scope="session")
def require_triton():
    if not importlib.util.find_spec("triton"):
        pytest.skip("requires Triton, which is available only on Linux")


@pytest.fixture(scope="module")
def simulator():
    """The simulated GPU, which runs the Triton kernels in the interpreter."""
    from oneshot.ops.dispatch import get_triton_error
    from tests.support.simulator import simulate_gpu

    with simulate_gpu() as gpu:
        assert get_triton_error(gpu.device) is None
        yield gpu


@pytest.fixture(scope="module")
def gpu(simulator):
    """The simulated GPU, with the reference operators instead of the slow interpreted kernels."""
    from tests.support.simulator import disable_kernels

    with disable_kernels():
        yield simulator


@pytest.fixture
def limited_gpu(gpu):
    """The `gpu` fixture with fresh memory statistics, for a test that changes its capacity."""
    from oneshot.runtime.device import get_memory_budget

    capacity_bytes = gpu.capacity_bytes
    gpu.reset_peak()
    gpu.num_out_of_memory_errors = 0
    yield gpu
    gpu.capacity_bytes = capacity_bytes
    get_memory_budget.cache_clear()


@pytest.fixture
def enable_kernels(gpu, monkeypatch):
    """Returns a function that makes the `gpu` fixture use the Triton kernels for the rest of the test."""
    import torch

    return lambda: monkeypatch.setattr("oneshot.ops.dispatch.GPU_DTYPES", {torch.float32})
