import errno
import os
import resource
import runpy
import shutil

import numba
import pytest
from numba.core.caching import _CacheLocator

from oneshot.errors import OneshotWarning
from oneshot.ops import kernel_cache
from oneshot.ops.jit import cpu_kernel


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    kernel_cache._warn_not_cached.cache_clear()
    return tmp_path / "cache"


def add_one(value):
    return value + 1


def is_loaded_from_cache(value=2):
    """Calls a new kernel, as another process would, and checks its result."""
    kernel = cpu_kernel(add_one)
    assert kernel(value) == value + 1
    return bool(kernel.stats.cache_hits)


def flip_middle_bit(content):
    damaged = bytearray(content)
    damaged[len(content) // 2] ^= 1
    return damaged


@pytest.mark.parametrize(
    "damage_content",
    [
        lambda content: b"",
        lambda content: content[:100],
        lambda content: bytes(len(content)),
        flip_middle_bit,
    ],
    ids=["empty", "truncated", "zeroed", "flipped_bit"],
)
def test_damaged_file_is_recompiled_and_replaced(cache_directory, damage_content):
    assert not is_loaded_from_cache()
    (path,) = cache_directory.glob("*/*")
    path.write_bytes(damage_content(path.read_bytes()))
    assert not is_loaded_from_cache()
    assert is_loaded_from_cache()


def test_code_of_another_signature_is_not_loaded(cache_directory):
    assert not is_loaded_from_cache(2)
    (integer_path,) = cache_directory.glob("*/*")
    assert not is_loaded_from_cache(0.5)
    (float_path,) = set(cache_directory.glob("*/*")) - {integer_path}
    shutil.copy(integer_path, float_path)
    assert not is_loaded_from_cache(0.5)
    assert is_loaded_from_cache(2)


def test_edited_source_is_recompiled(cache_directory, tmp_path):
    source_path = tmp_path / "constant.py"
    for constant in (1, 22):  # The bytecode is the same for both.
        source_path.write_text(f"def get_constant():\n    return {constant}\n")
        function = runpy.run_path(str(source_path), run_name=__name__)["get_constant"]
        assert cpu_kernel(function)() == constant
    assert len(list(cache_directory.glob("*/*"))) == 1


def test_write_error_warns_once_and_leaves_no_file(cache_directory):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))  # Writes then fail as on a full disk.
    try:
        with pytest.warns(OneshotWarning) as recorded_warnings:
            cache_hits = [is_loaded_from_cache(), is_loaded_from_cache()]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert cache_hits == [False, False]
    (warning,) = recorded_warnings
    assert f"{os.strerror(errno.EFBIG)}: {cache_directory}" in str(warning.message)
    assert not list(cache_directory.glob("*/*"))


def test_kernel_runs_without_writable_directory(cache_directory, monkeypatch):
    def raise_permission_error(locator):
        raise PermissionError

    monkeypatch.setattr(_CacheLocator, "ensure_cache_path", raise_permission_error)
    with pytest.warns(OneshotWarning, match="Set NUMBA_CACHE_DIR to a writable directory"):
        assert not is_loaded_from_cache()
