"""The disk cache of compiled CPU kernels, which tolerates damaged files, write errors and concurrent jobs.

Numba's own cache executes machine code without verifying it, and raises an error for a truncated file or a
full disk. It also numbers a kernel's files through an unlocked index, so two jobs that compile different
signatures can leave the code of one under the entry of the other. This module keeps Numba's choice of the
directory and its serialization, and replaces only the storage.
"""

import functools
import hashlib
import pickle
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, NullCache
from numba.core.serialize import dumps

from oneshot.checksums import compute_checksum
from oneshot.errors import OneshotWarning
from oneshot.files import write_bytes_atomically

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def create_kernel_cache(function: Callable[..., Any]) -> Any:
    """Returns the cache for the Numba dispatcher of `function`."""
    try:
        return _KernelCache(function)
    except RuntimeError:  # Numba found no writable directory.
        return _UnavailableCache()


class _KernelFiles:
    """Stores each signature of one kernel in its own file, as a checksum followed by the pickled code.

    The method names are those of Numba's `IndexDataCacheFile`. A key identifies the signature and the CPU.

    Args:
        directory: The cache directory.
        kernel_name: The prefix of the file names.
        source_stamp: Identifies the version of the kernel's source code.
    """

    def __init__(self, directory: Path, kernel_name: str, source_stamp: Any) -> None:
        self.directory = directory
        self.kernel_name = kernel_name
        self.source_stamp = source_stamp

    def load(self, key: Any) -> Any:
        """Returns the stored code, or None if the file is missing, unreadable, outdated or damaged."""
        try:
            content = self._get_path(key).read_bytes()
        except OSError:
            return None
        checksum = content[:_CHECKSUM_BYTES]
        payload = content[_CHECKSUM_BYTES:]
        return pickle.loads(payload) if checksum == self._compute_checksum(key, payload) else None

    def save(self, key: Any, code: Any) -> None:
        """Writes `code`, and replaces any outdated or damaged file."""
        payload = dumps(code)
        write_bytes_atomically(self._get_path(key), self._compute_checksum(key, payload) + payload)

    def _get_path(self, key: Any) -> Path:
        key_hash = hashlib.sha256(repr(key).encode()).hexdigest()[:16]
        return self.directory / f"{self.kernel_name}.{key_hash}.kernel"

    def _compute_checksum(self, key: Any, payload: bytes) -> bytes:
        """Hashes `payload` with all that it was compiled from, so that outdated code fails the same check."""
        origin = repr((numba.__version__, self.source_stamp, key))
        return hashlib.sha256(origin.encode() + payload).digest()


class _KernelCache(FunctionCache):
    """Numba's cache with `_KernelFiles` as its storage. A write error is a warning."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        source_stamp = (self._impl.locator.get_source_stamp(), _compute_helper_checksum())
        self._cache_file = _KernelFiles(Path(self.cache_path), self._impl.filename_base, source_stamp)

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        try:
            super().save_overload(signature, compile_result)
        except OSError as error:
            _warn_not_cached(f"{error.strerror}: {self.cache_path}")


class _UnavailableCache(NullCache):
    """Stores nothing, and warns when the first kernel is compiled."""

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        _warn_not_cached(f"neither {Path(__file__).parent} nor the user's cache directory is writable")


@functools.cache
def _compute_helper_checksum() -> str:
    """Hashes this package's modules. Numba tracks only a kernel's own file, not those of its helpers."""
    return compute_checksum(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))


@functools.cache  # Numba resets the registry with which `warnings` suppresses repetitions.
def _warn_not_cached(reason: str) -> None:
    warnings.warn(
        f"Compiled kernels cannot be cached ({reason}), so each process compiles them again. "
        "Set NUMBA_CACHE_DIR to a writable directory with free space.",
        OneshotWarning,
        stacklevel=1,
    )
