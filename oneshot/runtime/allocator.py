"""Allocator settings that reuse memory between steps, which avoids page faults."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Parameter numbers of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3

_MIB = 1 << 20
_is_active = ContextVar("retain_freed_memory", default=False)


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Makes glibc keep freed memory within the context. Has no effect with another C library.

    By default glibc returns the tensors of each step to the operating system, and the next step faults
    the pages in again. Contexts may nest, as validation does in training: only the outermost one restores
    the settings.
    """
    if _is_active.get() or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)
    libc.mallopt(_M_TRIM_THRESHOLD, 1024 * _MIB)
    libc.mallopt(_M_TOP_PAD, 128 * _MIB)
    token = _is_active.set(True)
    try:
        yield
    finally:
        # glibc's dynamic thresholds converge to these values in a program with large arrays.
        libc.mallopt(_M_TRIM_THRESHOLD, 64 * _MIB)
        libc.mallopt(_M_TOP_PAD, _MIB // 8)
        _is_active.reset(token)
