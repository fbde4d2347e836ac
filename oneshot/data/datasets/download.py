"""Downloading one file, with retries and resumption, and verifying its hash."""

import hashlib
import os
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING

from oneshot.errors import OneshotError

if TYPE_CHECKING:
    import requests

ProgressCallback = Callable[[str, int, int | None], None]
"""Receives a file or task name, the completed amount (bytes, for a download), and the total if known."""

_TIMEOUT_SECONDS = 30.0  # For the connection and for each read, not for the whole download.
_MAX_RETRIES = 5  # Consecutive attempts that receive no new bytes.
_MAX_CONNECT_RETRIES = 2  # A machine without a network fails quickly.
_BACKOFF_FACTOR = 1.0  # Retries are delayed by 0, 2, 4, 8 and 16 seconds, or by the server's Retry-After.
_RETRIED_STATUSES = (408, 429, 500, 502, 503, 504)
_CHUNK_BYTES = 2**16
_GIT_BLOB_PREFIX = "blob:"


def download_file(url: str, path: Path, expected_hash: str | None, progress: ProgressCallback | None) -> None:
    """Downloads a file. `path` is created only if the download is complete and has the expected hash.

    An incomplete download is kept as a hidden file beside `path`, and the next call resumes it. The caller
    must therefore hold `storage.lock_path` for the dataset.

    Args:
        url: The URL of the file.
        path: The destination.
        expected_hash: A hash as in `matches_hash`, or None if none is published.
        progress: Called after each chunk.

    Raises:
        OneshotError: The request failed after all retries, or the hash differs.
    """
    import requests

    def report_progress(num_bytes: int, total_bytes: int | None) -> None:
        if progress:
            progress(path.name, num_bytes, total_bytes)

    hint = f"Try again, or put the dataset's files in {path.parent} yourself."
    partial_path = path.with_name(f".{path.name}.download")
    partial_path.touch()
    try:
        _download_with_retries(url, partial_path, report_progress)
    except requests.RequestException as error:
        reason = str(error) if error.response is None else f"HTTP {error.response.status_code}"
        if num_bytes := partial_path.stat().st_size:
            reason += f"; the next attempt resumes after {num_bytes:,} bytes"
        else:
            partial_path.unlink()
        raise OneshotError(f"Cannot download {url} ({reason}). {hint}") from error
    if expected_hash and not matches_hash(partial_path, expected_hash):
        partial_path.unlink()
        raise OneshotError(f"{url} does not have the expected hash, so it was discarded. {hint}")
    partial_path.replace(path)


def matches_hash(path: Path, expected_hash: str) -> bool:
    """Returns whether a file has `expected_hash`: a SHA-256 hex digest, or "blob:" and a git blob id."""
    if expected_hash.startswith(_GIT_BLOB_PREFIX):
        digest = hashlib.sha1(b"blob %d\0" % path.stat().st_size)
    else:
        digest = hashlib.sha256()
    with path.open("rb") as file:
        actual_hash = hashlib.file_digest(file, lambda: digest).hexdigest()
    return actual_hash == expected_hash.removeprefix(_GIT_BLOB_PREFIX)


def _download_with_retries(url: str, path: Path, report_progress: Callable[[int, int | None], None]) -> None:
    """Completes the file at `path`. urllib3 retries a request, and a Range request resumes a broken body."""
    import requests
    from urllib3 import Retry

    initial_retry = Retry(
        total=_MAX_RETRIES,
        connect=_MAX_CONNECT_RETRIES,
        backoff_factor=_BACKOFF_FACTOR,
        status_forcelist=_RETRIED_STATUSES,
        raise_on_status=False,
    )
    retry = initial_retry
    max_size = path.stat().st_size
    with requests.Session() as session:
        for scheme in ("http://", "https://"):
            session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=initial_retry))
        session.headers["Accept-Encoding"] = "identity"  # Ranges and Content-Length then count file bytes.
        while True:
            offset = path.stat().st_size
            headers = {"Range": f"bytes={offset}-"} if offset else {}
            with session.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
                if offset and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                    return  # No bytes remain. The caller verifies the content.
                response.raise_for_status()
                try:
                    _write_body(response, path, report_progress)
                    return
                except requests.RequestException:
                    if path.stat().st_size > max_size:
                        max_size = path.stat().st_size
                        retry = initial_retry
                    if not retry.total:
                        raise
            retry = retry.increment("GET", url)
            retry.sleep()


def _write_body(
    response: "requests.Response", path: Path, report_progress: Callable[[int, int | None], None]
) -> None:
    """Appends the body to `path`, or replaces its content if the server ignored the Range header."""
    with path.open("ab" if response.status_code == HTTPStatus.PARTIAL_CONTENT else "wb") as file:
        content_length = response.headers.get("Content-Length", "")
        total_bytes = file.tell() + int(content_length) if content_length.isdecimal() else None
        for chunk in response.iter_content(_CHUNK_BYTES):
            file.write(chunk)
            report_progress(file.tell(), total_bytes)
        file.flush()
        os.fsync(file.fileno())
