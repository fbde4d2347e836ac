"""The host memory that this process may still allocate, and the errors that report its exhaustion."""

import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")

# These failures have no exception class. The last two occur when an rlimit leaves no address space.
_OUT_OF_MEMORY_MESSAGES = (
    "DefaultCPUAllocator",
    "std::bad_alloc",
    "Cannot allocate memory",
    "can't start new thread",
    "failed to map segment from shared object",
)


class AvailableMemory(NamedTuple):
    """The memory that remains under one limit.

    Attributes:
        num_bytes: The bytes that this process can allocate in addition to those that it holds.
        limit_description: A sentence that names the limit, with a leading space. It is empty if the limit is
            the machine's free memory.
    """

    num_bytes: float
    limit_description: str = ""


class _CgroupLayout(NamedTuple):
    """The names of the memory controller's files, and the keys of the reclaimable caches in memory.stat."""

    mount_directory: str
    limit_file: str
    usage_file: str
    cache_keys: tuple[str, ...]


_CGROUP_V1 = _CgroupLayout(
    "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_CGROUP_V2 = _CgroupLayout(
    "", "memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")
)


def get_available_memory(num_processes: int = 1) -> AvailableMemory:
    """Returns the minimum of the machine's free memory, and of what the cgroup limits and rlimits leave.

    Args:
        num_processes: The number of processes that share the machine and the cgroup equally. An rlimit
            applies to each process separately.
    """
    shared = min([AvailableMemory(psutil.virtual_memory().available), *_iter_cgroup_limits()])
    return min([shared._replace(num_bytes=shared.num_bytes / num_processes), *_iter_resource_limits()])


def configure_arrow_allocator() -> None:
    """Selects the system allocator for Arrow under an rlimit. It has no effect once Arrow has allocated.

    Arrow's default allocator reserves 1 GB of address space, which an rlimit counts although it is unused.
    """
    if list(_iter_resource_limits()):
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")


def is_host_out_of_memory(error: BaseException) -> bool:
    """Returns whether `error`, or an error in the chain of its causes, is a failed host allocation."""
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return True
    is_library_error = isinstance(error, RuntimeError | ImportError | OSError)
    if is_library_error and any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES):
        return True
    return error.__cause__ is not None and is_host_out_of_memory(error.__cause__)


def format_out_of_memory(is_training: bool) -> str:
    """Formats the message for an error that `is_host_out_of_memory` recognizes.

    Args:
        is_training: Whether the failed command trains a model, so that it accepts the model's settings.
    """
    advice = "Use fewer threads (OMP_NUM_THREADS=1), or a run that was trained with a lower --max-nodes."
    if is_training:
        advice = (
            "Lower --max-nodes (or --rv) or --set width. To keep the settings and resume from the last "
            "checkpoint, use fewer threads (OMP_NUM_THREADS=1) or more memory."
        )
    return f"The process ran out of memory.{get_available_memory().limit_description} {advice}"


def _iter_cgroup_limits() -> Iterator[AvailableMemory]:
    """Yields what remains under the limit of this process's cgroup, and under that of each ancestor."""
    for line in _read_text(CGROUP_MEMBERSHIP_PATH).splitlines():
        _, controllers, cgroup_name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        layout = _CGROUP_V1 if controllers else _CGROUP_V2
        cgroup = PurePosixPath(cgroup_name.lstrip("/"))
        # A container may have its own cgroup mounted as the root, in which case only the last one exists.
        for ancestor in (cgroup, *cgroup.parents):
            directory = CGROUP_ROOT / layout.mount_directory / ancestor
            limit_path = directory / layout.limit_file
            limit_text = _read_text(limit_path)
            if limit_text.isdigit():  # Version 2 writes "max" for no limit.
                used_bytes = _read_cgroup_usage(directory, layout)
                yield _subtract_usage(int(limit_text), used_bytes, f"The cgroup ({limit_path})")


def _read_cgroup_usage(directory: Path, layout: _CgroupLayout) -> int:
    """Returns the bytes that a cgroup uses, without the caches that the kernel reclaims on demand."""
    statistics = dict(line.split() for line in _read_text(directory / "memory.stat").splitlines())
    cache_bytes = sum(int(statistics.get(key, 0)) for key in layout.cache_keys)
    return max(int(_read_text(directory / layout.usage_file) or 0) - cache_bytes, 0)


def _iter_resource_limits() -> Iterator[AvailableMemory]:
    """Yields what remains under RLIMIT_AS and RLIMIT_DATA, which count mappings and not resident pages."""
    if sys.platform != "linux":  # Windows has no rlimits, and macOS does not enforce these.
        return
    import resource

    for limit_id, usage_field, limit_name in (
        (resource.RLIMIT_AS, "vms", "RLIMIT_AS (ulimit -v)"),
        (resource.RLIMIT_DATA, "data", "RLIMIT_DATA (ulimit -d)"),
    ):
        limit_bytes, _ = resource.getrlimit(limit_id)
        if limit_bytes != resource.RLIM_INFINITY:
            yield _subtract_usage(
                limit_bytes, getattr(psutil.Process().memory_info(), usage_field), limit_name
            )


def _subtract_usage(limit_bytes: int, used_bytes: int, limit_name: str) -> AvailableMemory:
    description = f" {limit_name} limits the memory to {limit_bytes / 1e9:,.1f} GB."
    return AvailableMemory(max(limit_bytes - used_bytes, 0), description)


def _read_text(path: Path) -> str:
    """Returns the stripped content of a file of the kernel, or an empty string if it is unreadable."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
