"""Selecting the implementation of an operator: Numba, Triton, or the PyTorch reference."""

import functools

import torch
from torch import Tensor

GPU_DEVICE_TYPES = {"cuda"}
GPU_DTYPES = {torch.float32}


def has_cpu_kernels(tensor: Tensor) -> bool:
    """Returns whether the Numba kernels support the device and dtype of `tensor`."""
    return tensor.device.type == "cpu" and tensor.dtype in (torch.float32, torch.float64)


def has_gpu_kernels(tensor: Tensor) -> bool:
    """Returns whether the Triton kernels support the device and dtype of `tensor`."""
    return tensor.dtype in GPU_DTYPES and has_triton(tensor.device)


def has_triton(device: torch.device) -> bool:
    """Returns whether `device` is a GPU on which all of `oneshot.ops.gpu` can run."""
    return device.type in GPU_DEVICE_TYPES and get_triton_error(device) is None


@functools.cache
def get_triton_error(device: torch.device) -> str | None:
    """Returns the first line of the error that prevents Triton from running on `device`, or None.

    PyTorch for Windows does not include Triton, and Triton needs a C compiler at run time.
    """
    try:
        from oneshot.ops.gpu.launch import try_launch

        try_launch(device)
    except Exception as error:
        return f"{type(error).__name__}: {error}".splitlines()[0]
    return None
