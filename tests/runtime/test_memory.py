import errno
import os
import resource
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from oneshot.errors import OneshotError
from oneshot.runtime import memory
from oneshot.runtime.memory import format_out_of_memory, get_available_memory, is_host_out_of_memory

GB = 10**9
V1_NO_LIMIT = 9223372036854771712


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    """Mocks a machine with 64 GB of free memory, and returns a function that writes its cgroup files."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GB))
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP_PATH", tmp_path / "membership")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)

    def write_files(membership, contents_by_path):
        for name, content in {"membership": membership, **contents_by_path}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write_files


@pytest.mark.parametrize(
    ("membership", "contents_by_path", "expected_bytes", "expected_file"),
    [
        pytest.param(
            "0::/",
            {
                "memory.max": 8 * GB,
                "memory.current": 7 * GB,
                "memory.stat": f"active_file {GB}\ninactive_file {3 * GB}\nslab_reclaimable {GB}",
            },
            6 * GB,
            "memory.max",
            id="v2_container_with_page_cache",
        ),
        pytest.param(
            "0::/job/step/task",
            {
                "job/memory.max": 4 * GB,
                "job/memory.current": 3 * GB,
                "job/step/memory.max": 3 * GB,
                "job/step/memory.current": GB,
                "job/step/task/memory.max": "max",
            },
            GB,
            "job/memory.max",
            id="v2_limit_of_ancestor",
        ),
        pytest.param(
            "5:cpu,cpuacct:/other\n4:hugetlb,memory:/job\n0::/",
            {
                "memory/memory.limit_in_bytes": V1_NO_LIMIT,
                "memory/other/memory.limit_in_bytes": GB,
                "memory/job/memory.limit_in_bytes": 8 * GB,
                "memory/job/memory.usage_in_bytes": 5 * GB,
                "memory/job/memory.stat": f"inactive_file 0\ntotal_inactive_file {2 * GB}",
            },
            5 * GB,
            "memory/job/memory.limit_in_bytes",
            id="v1_hybrid",
        ),
        pytest.param(
            "4:memory:/docker/0123",
            {"memory/memory.limit_in_bytes": 2 * GB, "memory/memory.usage_in_bytes": 3 * GB},
            0,
            "memory/memory.limit_in_bytes",
            id="v1_container_mounted_as_root",
        ),
    ],
)
def test_get_available_memory_reads_cgroup_limit(
    write_cgroups, tmp_path, membership, contents_by_path, expected_bytes, expected_file
):
    write_cgroups(membership, contents_by_path)
    available = get_available_memory()
    assert available.num_bytes == expected_bytes
    assert str(tmp_path / expected_file) in available.limit_description
    assert get_available_memory(num_processes=2).num_bytes == expected_bytes / 2


@pytest.mark.parametrize("contents_by_path", [{}, {"memory.max": "max"}, {"memory.max": 100 * GB}])
def test_get_available_memory_returns_free_memory_without_lower_limit(write_cgroups, contents_by_path):
    assert get_available_memory() == (64 * GB, "")
    write_cgroups("0::/", contents_by_path)
    assert get_available_memory() == (64 * GB, "")


def test_is_host_out_of_memory_recognizes_cpu_allocator_error_and_its_wrappers():
    with pytest.raises(RuntimeError) as allocator_error:
        torch.empty(2**60, dtype=torch.uint8)
    assert is_host_out_of_memory(allocator_error.value)
    wrapper = OneshotError("best.safetensors is missing or damaged.")
    wrapper.__cause__ = allocator_error.value
    assert is_host_out_of_memory(wrapper)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (MemoryError(), True),
        (OSError(errno.ENOMEM, "mmap failed"), True),
        (RuntimeError("can't start new thread"), True),
        (OSError(errno.ENOSPC, "No space left on device"), False),
        (torch.OutOfMemoryError("CUDA out of memory"), False),
        (OneshotError("There is no entity 'std::bad_alloc'."), False),
    ],
)
def test_is_host_out_of_memory_classifies_error(error, expected):
    assert is_host_out_of_memory(error) == expected


def test_format_out_of_memory_names_limit_and_flags(write_cgroups):
    write_cgroups("0::/", {"memory.max": 2 * GB})
    assert "limits the memory to 2.0 GB. Lower --max-nodes" in format_out_of_memory(is_training=True)
    assert "limits the memory to 2.0 GB. Use fewer threads" in format_out_of_memory(is_training=False)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce these limits")
@pytest.mark.parametrize(("limit_bytes", "expected"), [(resource.RLIM_INFINITY, None), (4 * GB, "system")])
def test_configure_arrow_allocator_selects_system_pool_under_rlimit(monkeypatch, limit_bytes, expected):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit_bytes, limit_bytes))
    memory.configure_arrow_allocator()
    assert os.environ.get("ARROW_DEFAULT_MEMORY_POOL") == expected
