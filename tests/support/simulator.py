"""A simulated GPU, on which all GPU code runs without the hardware.

Its tensors wrap CPU tensors. Like CUDA tensors, they cannot be combined with CPU tensors or converted to
NumPy arrays, and its memory can run out. Triton's interpreter runs the kernels. It cannot reveal anything
about speed or race conditions.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from oneshot.ops import dispatch

DEVICE_TYPE = "simulated"
DEFAULT_CAPACITY = 8e9
# Replaces `launch.TILE_SIZE`. The interpreter's time depends on the number of tiles, hardly on their size.
INTERPRETER_TILE_SIZE = 2**12
TRANSFER_OPERATORS = {"_to_copy", "copy_"}  # These accept tensors from both devices.
INDEXING_OPERATORS = {"index", "index_put", "index_put_", "_index_put_impl_"}  # These accept CPU indices.
SYNCHRONIZING_OPERATORS = {
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "_unique2",
    "bincount",
    "equal",
    "isin",
}


class SimulatedTensor(Tensor):
    """A tensor on the simulated GPU, whose values are stored in `cpu_tensor`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, cpu_tensor: Tensor) -> "SimulatedTensor":
        self = Tensor._make_wrapper_subclass(
            cls,
            cpu_tensor.shape,
            strides=cpu_tensor.stride(),
            storage_offset=cpu_tensor.storage_offset(),
            dtype=cpu_tensor.dtype,
            device=f"{DEVICE_TYPE}:0",
        )
        self.cpu_tensor = cpu_tensor
        return self

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise RuntimeError("A simulated tensor was used outside `simulate_gpu`, or from another thread.")

    def __repr__(self) -> str:
        return f"SimulatedTensor({self.cpu_tensor})"

    def __deepcopy__(self, memo: dict) -> Tensor:
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def tolist(self) -> Any:
        return self.cpu().tolist()


class GPUSimulator(TorchDispatchMode):
    """Runs the operators of the simulated GPU on the CPU, and counts their memory and synchronizations.

    Attributes:
        device: The simulated device.
        capacity_bytes: The size of its memory.
        allocated_bytes: The memory that its tensors occupy.
        peak_bytes: The maximum of `allocated_bytes` so far.
        num_out_of_memory_errors: The number of allocations that have failed.
        call_counts: The number of calls of each kernel, and of each operator that is not a view.
        sync_counts: For each operator, the number of times that the host would have waited for the GPU.
    """

    def __init__(self) -> None:
        super().__init__()
        self.device = torch.device(DEVICE_TYPE, 0)
        self.capacity_bytes = DEFAULT_CAPACITY
        self.allocated_bytes = 0
        self.peak_bytes = 0
        self.num_out_of_memory_errors = 0
        self.call_counts: Counter[str] = Counter()
        self.sync_counts: Counter[str] = Counter()
        self._storage_addresses: set[int] = set()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        tensors = _collect_tensors((*args, *kwargs.values()))
        has_gpu_input = any(isinstance(tensor, SimulatedTensor) for tensor in tensors)
        output_device = kwargs.get("device")
        has_gpu_output = has_gpu_input if output_device is None else output_device.type == DEVICE_TYPE
        if not (has_gpu_input or has_gpu_output):
            return operator(*args, **kwargs)

        name = operator.overloadpacket.__name__
        if has_gpu_input:
            _check_same_device(name, args, tensors)
        if not operator.is_view:
            self.call_counts[name] += 1
        if not has_gpu_output or _is_synchronizing(name, args, kwargs):
            self.sync_counts[name] += 1

        if output_device is not None:
            kwargs["device"] = torch.device("cpu")
        cpu_kwargs = {key: _map_tensors(_unwrap_tensor, value) for key, value in kwargs.items()}
        result = operator(*_map_tensors(_unwrap_tensor, args), **cpu_kwargs)
        if isinstance(result, Tensor) and operator._schema.is_mutable and "out" not in kwargs:
            if torch.Tag.inplace_view in operator.tags:
                with torch.utils._mode_utils.no_dispatch():
                    args[0].as_strided_(result.shape, result.stride(), result.storage_offset())
            return args[0]
        if "empty" in name:
            _poison_memory(result)
        return _map_tensors(self._wrap_tensor, result) if has_gpu_output else result

    def reset_peak(self) -> None:
        """Sets `peak_bytes` to `allocated_bytes`."""
        self.peak_bytes = self.allocated_bytes

    def scale_capacity(self, ratio: float) -> None:
        """Multiplies `capacity_bytes` by `ratio`."""
        self.capacity_bytes *= ratio

    def _wrap_tensor(self, cpu_tensor: Tensor) -> SimulatedTensor:
        """Moves a CPU tensor to the device, and accounts for its storage if that is new."""
        storage = cpu_tensor.untyped_storage()
        num_bytes = storage.nbytes()
        address = storage.data_ptr()
        if num_bytes and address not in self._storage_addresses:
            if self.allocated_bytes + num_bytes > self.capacity_bytes:
                self.num_out_of_memory_errors += 1
                raise torch.OutOfMemoryError(f"The simulated GPU is out of memory for {num_bytes:,} bytes.")
            self._storage_addresses.add(address)
            self.allocated_bytes += num_bytes
            self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)
            weakref.finalize(storage, self._release_storage, address, num_bytes)
        return SimulatedTensor(cpu_tensor)

    def _release_storage(self, address: int, num_bytes: int) -> None:
        self._storage_addresses.discard(address)
        self.allocated_bytes -= num_bytes


def _unwrap_tensor(tensor: Tensor) -> Tensor:
    return tensor.cpu_tensor if isinstance(tensor, SimulatedTensor) else tensor


def _collect_tensors(values: Iterable[Any]) -> list[Tensor]:
    """Returns the tensors in nested lists and tuples. PyTorch's pytree functions are much slower."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif type(value) in (list, tuple):
            tensors += _collect_tensors(value)
    return tensors


def _map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Applies `function` to a tensor, or to each tensor in nested lists and tuples."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([_map_tensors(function, item) for item in value])
    return value


def _check_same_device(name: str, args: Any, tensors: list[Tensor]) -> None:
    """Raises `RuntimeError` if `tensors` include a CPU tensor that CUDA would reject. Scalars are allowed."""
    if name in TRANSFER_OPERATORS:
        return
    if name in INDEXING_OPERATORS and isinstance(args[0], SimulatedTensor):
        tensors = [tensor for tensor in tensors if all(tensor is not index for index in args[1])]
    if any(not isinstance(tensor, SimulatedTensor) and tensor.dim() for tensor in tensors):
        raise RuntimeError(f"{name} received tensors from both the CPU and the simulated GPU.")


def _is_synchronizing(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Returns whether the host needs the values of an operator's inputs, for example to size its output."""
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    if name in INDEXING_OPERATORS:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return name in SYNCHRONIZING_OPERATORS


def _poison_memory(tensor: Tensor) -> None:
    """Fills a new tensor with values that expose a read of uninitialized memory."""
    if tensor.is_floating_point():
        tensor.fill_(torch.nan)
    else:
        tensor.fill_(2**30 if tensor.itemsize > 2 else 1)


class _DeferredExecutor:
    """Replaces a `ThreadPoolExecutor`. A task runs in the thread that asks for its result."""

    def __init__(self, **_: Any) -> None:
        pass

    def submit(self, function: Any, *args: Any) -> Any:
        return SimpleNamespace(result=partial(function, *args))

    def shutdown(self, wait: bool) -> None:
        pass


@contextmanager
def simulate_gpu() -> Iterator[GPUSimulator]:
    """Activates the simulated GPU. Its device type stays registered with PyTorch until the process ends.

    `TRITON_INTERPRET=1` must be in the environment before Triton is first imported.
    """
    if not hasattr(torch, DEVICE_TYPE):
        torch.utils.backend_registration._setup_privateuseone_for_python_backend(DEVICE_TYPE)
        torch._C._set_only_lift_cpu_tensors(True)
    gpu = GPUSimulator()
    with ExitStack() as stack:
        for patcher in (*_mock_triton(gpu), *_mock_torch(gpu)):
            stack.enter_context(patcher)
        # The dispatch mode is thread-local, so prefetching and the backward pass must run in this thread.
        stack.enter_context(patch("oneshot.training.edge_masking.ThreadPoolExecutor", _DeferredExecutor))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield stack.enter_context(gpu)


def disable_kernels() -> AbstractContextManager:
    """Returns a context in which the reference operators replace the slow interpreted Triton kernels."""
    return patch.object(dispatch, "GPU_DTYPES", set())


def _mock_triton(gpu: GPUSimulator) -> list[AbstractContextManager]:
    """Returns the patches that send simulated tensors to Triton's interpreter."""
    from triton.runtime.interpreter import InterpretedFunction

    from oneshot.ops.gpu import launch

    interpret_kernel = InterpretedFunction.run

    def run_kernel(kernel: Any, *args: Any, **kwargs: Any) -> None:
        tensors = [value for value in args if isinstance(value, Tensor)]
        if not all(isinstance(tensor, SimulatedTensor) for tensor in tensors):
            raise RuntimeError(f"{kernel.fn.__name__} received a CPU tensor.")
        if not all(tensor.is_contiguous() for tensor in tensors):
            raise RuntimeError(f"{kernel.fn.__name__} received a non-contiguous tensor.")
        gpu.call_counts[f"{kernel.fn.__module__}.{kernel.fn.__name__}"] += 1
        with _disable_current_modes(), _patch_language_once():
            interpret_kernel(kernel, *_map_tensors(_unwrap_tensor, args), **kwargs)

    return [
        patch.object(InterpretedFunction, "run", run_kernel),
        patch.object(launch, "TILE_SIZE", INTERPRETER_TILE_SIZE),
        patch.object(dispatch, "GPU_DEVICE_TYPES", {DEVICE_TYPE}),
    ]


def _patch_language_once() -> AbstractContextManager:
    """Returns a context for one launch, in which the interpreter patches `triton.language` once per module.

    It otherwise does so on every call of a device function, which takes most of its time.
    """
    from triton.runtime import interpreter

    patch_language = interpreter._patch_lang
    scope_by_module = {}

    def patch_if_new(function: Callable[..., Any]) -> Any:
        if function.__module__ not in scope_by_module:
            scope_by_module[function.__module__] = patch_language(function)
        return scope_by_module[function.__module__]

    return patch.object(interpreter, "_patch_lang", patch_if_new)


def _mock_torch(gpu: GPUSimulator) -> list[AbstractContextManager]:
    """Returns the patches for the parts of PyTorch that do not support the simulated device."""
    cpu_generator_class = torch.Generator
    cpu_gru_cell = torch.gru_cell

    class CPUGeneratorFactory(type):
        """A metaclass, so that the replacement of `torch.Generator` is still valid in annotations."""

        def __call__(cls, device: Any = None) -> Any:
            return cpu_generator_class()

    def gru_cell(*inputs: Tensor) -> Tensor:
        """Runs on the CPU, which lacks the fused operator that PyTorch selects for any other device."""
        return cpu_gru_cell(*(tensor.cpu() for tensor in inputs)).to(inputs[0].device)

    return [
        patch.object(torch, "Generator", CPUGeneratorFactory("Generator", (), {})),
        patch.object(torch, "gru_cell", gru_cell),
        patch.object(torch._VF, "gru_cell", gru_cell),
        patch.multiple(
            torch.cuda,
            mem_get_info=lambda _: (gpu.capacity_bytes - gpu.allocated_bytes, gpu.capacity_bytes),
            memory_reserved=lambda _: gpu.allocated_bytes,
            memory_allocated=lambda _: gpu.allocated_bytes,
            max_memory_allocated=lambda _: gpu.peak_bytes,
            reset_peak_memory_stats=lambda _: gpu.reset_peak(),
            set_per_process_memory_fraction=lambda ratio, _: gpu.scale_capacity(ratio),
            memory_stats=lambda _: {"num_ooms": gpu.num_out_of_memory_errors},
            empty_cache=lambda: None,
            synchronize=lambda _: None,
        ),
    ]
