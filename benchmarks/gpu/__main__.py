"""Checks the GPU code against the CPU, and measures its speed: python -m benchmarks.gpu --data-dir D

Each part runs in its own process with its own timeout, so one that fails or hangs does not affect the others.
The report is written after each part. The exit status is 1 if a part or a check failed. A missed performance
target is only reported.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import date
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.job import Job
from benchmarks.gpu.parts import PARTS, SYNTHETIC_DATA_PART, TIMED_PARTS, UNTIMED_PARTS
from oneshot.runtime.device import resolve_device

TOTAL_TIMEOUT_SECONDS = 525  # With the start-up, the benchmark takes under nine minutes.
MAX_STDERR_LENGTH = 3000


def run_part(name: str, args: argparse.Namespace) -> None:
    """Runs a part in this process. Each measurement is written at once, so that a crash does not lose it."""
    with ExitStack() as stack:
        device = args.device
        if args.tiny:
            from tests.support.simulator import disable_kernels, simulate_gpu

            device = stack.enter_context(simulate_gpu()).device
            if name != "kernels":
                stack.enter_context(disable_kernels())
        job = Job(resolve_device(device), args.data_dir, args.work_directory, args.tiny)
        for measurement in PARTS[name].function(job):
            with (args.work_directory / f"{name}.jsonl").open("a") as file:
                print(json.dumps(measurement.to_dict()), file=file)


def run_part_in_subprocess(name: str, work_directory: Path, deadline: float) -> dict[str, Any]:
    """Runs a part in a new process, and returns its report, with the measurements made before any failure.

    Args:
        name: A key of `PARTS`.
        work_directory: The temporary directory of all parts.
        deadline: The `time.monotonic` value at which the part is killed, if its own timeout is later.
    """
    start_time = time.monotonic()
    timeout = min(PARTS[name].timeout_seconds, deadline - start_time)
    worker_options = ["--work-directory", work_directory, "--parts", name]
    command = [sys.executable, "-m", __package__, *sys.argv[1:], *worker_options]
    error = None
    try:
        process = subprocess.run(command, capture_output=True, timeout=timeout)
        if process.returncode:
            stderr = process.stderr.decode(errors="replace")
            error = f"Exit status {process.returncode}.\n{stderr[-MAX_STDERR_LENGTH:]}"
    except subprocess.TimeoutExpired:
        error = f"Timed out after {max(timeout, 0):.0f} seconds."
    measurements_path = work_directory / f"{name}.jsonl"
    measurements_path.touch()
    measurements = [json.loads(line) for line in measurements_path.read_text().splitlines()]
    return {
        "passed": error is None and all(measurement.get("passed", True) for measurement in measurements),
        "seconds": round(time.monotonic() - start_time, 1),
        "figures": measurements,
        "error": error,
    }


def print_part_report(name: str, part_report: dict[str, Any]) -> None:
    """Prints a part's status, its scalar measurements and its error."""
    status = "done" if part_report["passed"] else "FAILED"
    print(f"{name}: {status} in {part_report['seconds']} s", flush=True)
    for measurement in part_report["figures"]:
        if isinstance(measurement["value"], list):
            continue
        line = f"  {measurement['name']}: {float(measurement['value']):.4g}"
        if not measurement.get("passed", True):
            line += " FAILED"
        if not measurement.get("target_met", True):
            line += " missed"
        print(line, flush=True)
    if part_report["error"]:
        print(part_report["error"], flush=True)


def run_benchmark(args: argparse.Namespace) -> bool:
    """Runs the selected parts, writes the report to `args.out`, and returns whether all parts passed."""
    deadline = time.monotonic() + TOTAL_TIMEOUT_SECONDS
    os.environ["TRITON_INTERPRET"] = "1" if args.tiny else "0"
    selected_names = set(args.parts)
    if any(name.startswith("wikikg2") for name in selected_names):
        selected_names.add(SYNTHETIC_DATA_PART)
    report: dict[str, Any] = {
        "date": str(date.today()),
        "device": "simulated" if args.tiny else torch.cuda.get_device_name(args.device),
        "cores": torch.get_num_threads(),
        "versions": {
            "python": platform.python_version(),
            "torch": torch.__version__,
            "numba": version("numba"),
            "torch-geometric": version("torch-geometric"),
        },
        "parts": {},
    }
    args.out.write_text(json.dumps(report))
    num_timed_workers = torch.get_num_threads() if args.tiny else 1
    with tempfile.TemporaryDirectory() as work_directory:
        run_subprocess = partial(
            run_part_in_subprocess, work_directory=Path(work_directory), deadline=deadline
        )
        for group, num_workers in ((UNTIMED_PARTS, len(UNTIMED_PARTS)), (TIMED_PARTS, num_timed_workers)):
            names = [name for name in group if name in selected_names]
            with ThreadPoolExecutor(num_workers) as executor:
                for name, part_report in zip(names, executor.map(run_subprocess, names), strict=True):
                    report["parts"][name] = part_report
                    args.out.write_text(json.dumps(report, indent=1))
                    print_part_report(name, part_report)
    return all(part_report["passed"] for part_report in report["parts"].values())


def main() -> None:
    """Runs the benchmark or, in one of its subprocesses, a single part."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="the directory that contains WN18RR")
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tiny", action="store_true", help="use a simulated GPU; the times are meaningless")
    parser.add_argument("--work-directory", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.work_directory:
        run_part(args.parts[0], args)
        return
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("there is no CUDA GPU; --tiny runs without one")
    sys.exit(0 if run_benchmark(args) else 1)


if __name__ == "__main__":
    main()
