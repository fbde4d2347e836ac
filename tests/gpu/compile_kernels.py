"""Compiles every Triton kernel without a GPU, and prints the capability and the name of each binary.

Usage: python -m tests.gpu.compile_kernels CAPABILITY...

This needs its own process, since Triton cannot compile once its interpreter is enabled. The operators launch
their kernels as usual, so the arguments are specialized as on a GPU, but the binaries do not run.
"""

import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from oneshot.ops import dispatch
from oneshot.runtime.device import CPU
from tests.support.operators import make_gpu_cases

WIDTHS = [(32, 8), (1, 3)]  # Pairs of hidden and attention channels. Triton specializes a size of 1.
WARP_SIZE = 32


def compile_kernels(capability):
    """Returns the name and the binary of each distinct compilation for a compute capability."""
    target = GPUTarget("cuda", capability, WARP_SIZE)
    # Triton caches the target of each device, so each capability needs its own device index.
    mock_driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(mock_driver)
    run_kernel = triton.JITFunction.run
    binaries = {}

    def compile_without_launch(kernel, *arguments, warmup, **options):
        binary = run_kernel(kernel, *arguments, warmup=True, **options)
        binaries[binary.hash] = (f"{kernel.fn.__module__}.{kernel.fn.__name__}", binary)

    with (
        patch.object(triton.JITFunction, "run", compile_without_launch),
        patch.object(dispatch, "GPU_DEVICE_TYPES", {"cpu"}),
    ):
        dispatch.get_triton_error.cache_clear()
        assert dispatch.get_triton_error(CPU) is None
        for hidden_channels, attention_channels in WIDTHS:
            for case in make_gpu_cases(20, CPU, hidden_channels, attention_channels).values():
                case.compute_results(case.fused, torch.float32)
    return binaries.values()


def main():
    for capability in map(int, sys.argv[1:]):
        for name, binary in compile_kernels(capability):
            assert binary.asm["cubin"]
            assert f".target sm_{capability}" in binary.asm["ptx"]
            sys.stdout.write(f"{capability} {name}\n")


if __name__ == "__main__":
    main()
