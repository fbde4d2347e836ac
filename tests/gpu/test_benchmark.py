"""`python -m benchmarks.gpu`, in its tiny mode."""

import json
import subprocess
import sys

import pytest

from benchmarks.gpu import __main__ as command
from benchmarks.gpu.job import Job, Measurement
from benchmarks.gpu.parts import PARTS, SYNTHETIC_DATA_PART

# The benchmark must run on a training machine that lacks these.
OPTIONAL_PACKAGES = ["ogb", "optuna", "platformdirs", "pyoxigraph", "xlsxwriter"]
# The lower bounds of each part's performance targets. None is a target with an upper bound, or with none.
EXPECTED_TARGETS = {
    "kernels": set(),
    "sampler": set(),
    "models": set(),
    "runs": set(),
    "stand-in": set(),
    "operator": {0.5, 10, None},
    "wn18rr": {0.567, None},
    "wikikg2-rv": {300},
    "wikikg2-2000": {20_000},
    "paper-step": {10, None},
    "wn18rr-steps": set(),
    "wikikg2-256": set(),
    "wikikg2-chunk": set(),
    "wikikg2-run": set(),
    "selfhier-steps": set(),
}


def test_benchmark_has_documented_parts():
    assert list(PARTS) == list(EXPECTED_TARGETS)


@pytest.mark.parametrize("name", PARTS)
def test_part_passes_its_checks(limited_gpu, enable_kernels, tmp_path, monkeypatch, name):
    for package in OPTIONAL_PACKAGES:
        monkeypatch.setitem(sys.modules, package, None)
    if name == "kernels":
        enable_kernels()
    job = Job(limited_gpu.device, data_dir=None, work_directory=tmp_path, tiny=True)
    if name.startswith("wikikg2"):
        list(PARTS[SYNTHETIC_DATA_PART].function(job))

    entries = json.loads(json.dumps([measurement.to_dict() for measurement in PARTS[name].function(job)]))

    assert entries
    assert [entry for entry in entries if not entry.get("passed", True)] == []
    assert {entry.get("at_least") for entry in entries if "target_met" in entry} == EXPECTED_TARGETS[name]


def run_command(directory, monkeypatch, *part_names):
    """Runs the benchmark's main process in this one. Returns the exit status and the report of each part."""
    report_path = directory / "report.json"
    monkeypatch.setattr(
        sys, "argv", ["benchmark", "--tiny", "--out", str(report_path), "--parts", *part_names]
    )
    with pytest.raises(SystemExit) as exit_info:
        command.main()
    return exit_info.value.code, json.loads(report_path.read_text())["parts"]


def test_benchmark_continues_after_part_crashes(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        f"sys.modules.update(dict.fromkeys({OPTIONAL_PACKAGES}))\n"
        "if sys.orig_argv[-1] == 'kernels': os.abort()\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    status, parts = run_command(tmp_path, monkeypatch, "kernels", "wikikg2-rv")
    assert status == 1
    assert list(parts) == ["kernels", SYNTHETIC_DATA_PART, "wikikg2-rv"]
    crashed_part = parts.pop("kernels")
    assert not crashed_part["passed"]
    assert "Exit status" in crashed_part["error"]
    assert all(part["passed"] and part["figures"] for part in parts.values())


@pytest.mark.parametrize(("is_target", "expected_status"), [(True, 0), (False, 1)])
def test_exit_status_reflects_checks_but_not_targets(tmp_path, monkeypatch, is_target, expected_status):
    def mock_subprocess(arguments, **_):
        work_directory = arguments[arguments.index("--work-directory") + 1]
        measurement = Measurement("speedup", 1, at_least=10, is_target=is_target)
        (work_directory / "operator.jsonl").write_text(json.dumps(measurement.to_dict()))
        return subprocess.CompletedProcess(arguments, returncode=0)

    monkeypatch.setattr(subprocess, "run", mock_subprocess)
    status, _ = run_command(tmp_path, monkeypatch, "operator")
    assert status == expected_status


@pytest.mark.parametrize(("value", "expected"), [(1, True), (2, False), (float("nan"), False)])
def test_measurement_fails_above_bound_and_on_nan(value, expected):
    assert Measurement("error", value, at_most=1).to_dict()["passed"] is expected
