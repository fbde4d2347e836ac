import importlib
import itertools
import re
from pathlib import Path

import numpy as np
from numba.core.bytecode import FunctionIdentity
from numba.core.dispatcher import Dispatcher

import oneshot
from oneshot.ops.jit import UniqueSymbolCompiler, cpu_kernel
from oneshot.ops.simd import load_row, sum_lanes, view_rows

PACKAGE_DIRECTORY = Path(oneshot.__file__).parent


def sum_doubled_row(rows):
    return sum_lanes(load_row(rows, 0) + load_row(rows, 0))


def test_cpu_kernel_symbols_differ_when_numba_counters_are_equal(monkeypatch):
    """Two processes have equal counters for different widths. Here the width and the counters are equal."""
    rows = view_rows(np.ones((1, 4), np.float32))
    symbol_sets = []
    for _ in range(2):
        monkeypatch.setattr(FunctionIdentity, "_unique_ids", itertools.count(10**9))
        kernel = cpu_kernel(sum_doubled_row)
        kernel._cache.disable()
        assert kernel(rows) == 8
        llvm_code = kernel.inspect_llvm(kernel.signatures[0])
        symbol_sets.append(
            set(re.findall(r"^define .*@(\w*(?:Record|Vector)\w*)\(", llvm_code, re.MULTILINE))
        )
    assert symbol_sets[0]
    assert not symbol_sets[0] & symbol_sets[1]


def test_all_kernels_are_compiled_by_cpu_kernel():
    kernels = []
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        source = path.read_text()
        if path.name != "jit.py":
            assert not re.search(r"\bnjit\b|numba\.jit|import numba\b.*\bjit\b|register_jitable", source), (
                path
            )
        if re.search(r"numba|cpu_kernel", source):
            module_name = ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts)
            members = vars(importlib.import_module(module_name)).values()
            kernels += [member for member in members if isinstance(member, Dispatcher)]
    assert len(kernels) > 20
    assert {kernel._compiler.pipeline_class for kernel in kernels} == {UniqueSymbolCompiler}
