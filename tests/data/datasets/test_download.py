import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from oneshot.data.datasets import download
from oneshot.errors import OneshotError

CONTENT = bytes(range(250)) * 4
CONTENT_HASH = hashlib.sha256(CONTENT).hexdigest()
BYTES_BEFORE_DISCONNECT = 100


@pytest.fixture
def server(monkeypatch):
    """A loopback server for `CONTENT`. Each request consumes one of `faults`, and is logged in `offsets`."""
    monkeypatch.setattr(download, "_BACKOFF_FACTOR", 0)
    monkeypatch.setattr(download, "_CHUNK_BYTES", 10)
    state = SimpleNamespace(faults=[], offsets=[], supports_range=True)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            offset = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").removesuffix("-"))
            state.offsets.append(offset)
            fault = state.faults.pop(0) if state.faults else None
            if isinstance(fault, int) or offset >= len(CONTENT):
                self.send_error(fault or 416)
                return
            is_partial = offset and state.supports_range
            body = CONTENT[offset:] if is_partial else CONTENT
            self.send_response(206 if is_partial else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:BYTES_BEFORE_DISCONNECT] if fault == "disconnect" else body)

    with HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{http_server.server_port}/f"
        yield state
        http_server.shutdown()


@pytest.mark.parametrize(
    ("faults", "supports_range", "expected_offsets"),
    [
        ([429, 503], True, [0, 0, 0]),
        (["disconnect", 429, "disconnect"], True, [0, 100, 100, 200]),
        (["disconnect"] * 9, True, list(range(0, 1000, 100))),
        (["disconnect"] * 2, False, [0, 100, 100]),
    ],
)
def test_download_retries_and_resumes(server, tmp_path, faults, supports_range, expected_offsets):
    server.faults = list(faults)
    server.supports_range = supports_range
    progress_calls = []
    download.download_file(
        server.url, tmp_path / "f", CONTENT_HASH, lambda *call: progress_calls.append(call)
    )
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"f": CONTENT}
    assert server.offsets == expected_offsets
    assert progress_calls[-1] == ("f", 1000, 1000)


def test_download_resumes_after_failed_call(server, tmp_path):
    server.faults = ["disconnect", *[503] * 6]
    with pytest.raises(OneshotError, match="HTTP 503; the next attempt resumes after 100 bytes"):
        download.download_file(server.url, tmp_path / "f", CONTENT_HASH, None)
    assert not (tmp_path / "f").exists()
    download.download_file(server.url, tmp_path / "f", CONTENT_HASH, None)
    assert ((tmp_path / "f").read_bytes(), server.offsets[-1]) == (CONTENT, 100)


def test_download_stops_if_retries_receive_no_new_bytes(server, tmp_path):
    server.faults = ["disconnect"] * 20
    server.supports_range = False
    with pytest.raises(OneshotError, match="Cannot download"):
        download.download_file(server.url, tmp_path / "f", None, None)
    assert len(server.offsets) == 6


def test_download_verifies_complete_partial_file(server, tmp_path):
    (tmp_path / ".f.download").write_bytes(CONTENT[::-1])
    with pytest.raises(OneshotError, match="expected hash"):
        download.download_file(server.url, tmp_path / "f", CONTENT_HASH, None)
    assert not list(tmp_path.iterdir())
    (tmp_path / ".f.download").write_bytes(CONTENT)
    download.download_file(server.url, tmp_path / "f", CONTENT_HASH, None)
    assert (tmp_path / "f").read_bytes() == CONTENT
