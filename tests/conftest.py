"""Fixtures for all tests."""

import gc
import signal
from pathlib import Path

import pytest
import requests
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Later collections then skip the many long-lived objects of the imported libraries.


@pytest.fixture(scope="session", autouse=True)
def default_sigint_handler():
    """Makes SIGINT raise `KeyboardInterrupt`, in this process and in its subprocesses.

    A non-interactive shell starts background jobs with SIGINT ignored. Python then installs no handler, and
    subprocesses inherit the ignored signal. A signal that has a handler is instead reset to its default
    action in a subprocess, so that a Python subprocess installs its own handler.
    """
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.fixture(scope="session", autouse=True)
def temporary_state_directory(tmp_path_factory):
    """Keeps the records of saved results out of the user's home directory, in subprocesses too."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def small_sample_sizes(request, monkeypatch):
    """Shrinks the minimum validation and calibration samples, which take most of the time of a tiny run.

    A test that compares its run with a stored one, or with one of another process, opts out by a marker.
    """
    if request.node.get_closest_marker("default_sample_sizes") is None:
        monkeypatch.setattr("oneshot.training.validator.MIN_TRIPLES", 10)
        monkeypatch.setattr("oneshot.inference.calibration.MIN_CALIBRATION_QUERIES", 32)


@pytest.fixture(autouse=True)
def block_external_requests(monkeypatch):
    """Fails a test that calls `requests.get` on any host except the loopback address."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    original_get = requests.get

    def get_local_url(url, **options):
        assert url.startswith("http://127.0.0.1:"), f"tests may only request 127.0.0.1, got {url}"
        return original_get(url, **options)

    monkeypatch.setattr(requests, "get", get_local_url)


@pytest.fixture(scope="session")
def shared_directory():
    """The directory of real datasets and golden scores next to the checkout."""
    directory = Path(__file__).parents[2] / "shared"
    if not (directory / "golden").is_dir():
        pytest.skip("requires the real datasets and golden scores in ../shared")
    return directory


@pytest.fixture(scope="session")
def demo_run(tmp_path_factory):
    """A briefly trained model of the demo graph. Tests must not modify its directory."""
    import oneshot

    return oneshot.train("demo", out=tmp_path_factory.mktemp("demo"), steps=100, max_nodes=150)
