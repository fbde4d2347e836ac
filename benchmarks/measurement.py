"""The duration and peak memory of a call or of a new process. Memory is read from Linux's /proc."""

import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.common import measure_seconds

SAVE_STATUS_AT_EXIT = (
    "import atexit; atexit.register(lambda: open({!r}, 'w').write(open('/proc/self/status').read()))"
)
RESET_PEAK_RSS = "5"  # The command for /proc/self/clear_refs.


def measure_call(function: Callable[[], object], repeats: int = 1, num_units: int = 1) -> tuple[float, float]:
    """Measures a function in this process.

    Args:
        function: The work to measure.
        repeats: The number of calls.
        num_units: The number of units of work, such as queries, in one call.

    Returns:
        The median seconds per unit, and the peak resident bytes of the process during the calls.
    """
    Path("/proc/self/clear_refs").write_text(RESET_PEAK_RSS)
    seconds_per_unit = measure_seconds(function, repeats) / num_units
    return seconds_per_unit, _read_peak_bytes(Path("/proc/self/status"))


def measure_program(code: str, *arguments: object, **environment: str) -> tuple[float, float]:
    """Runs `python -c code *arguments`, and returns its duration in seconds and its peak resident bytes."""
    with tempfile.NamedTemporaryFile() as status_file:
        program = f"{SAVE_STATUS_AT_EXIT.format(status_file.name)}\n{code}"
        command = [sys.executable, "-c", program, *map(str, arguments)]
        start_time = time.perf_counter()
        process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
        if process.returncode:
            raise RuntimeError(process.stderr)
        return time.perf_counter() - start_time, _read_peak_bytes(Path(status_file.name))


def run_in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    """Returns `function(*arguments)`, computed in a newly spawned process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def _read_peak_bytes(status_path: Path) -> float:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status_path.read_text())[0])
