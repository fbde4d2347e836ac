import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from oneshot.files import atomic_path, expand_path, write_bytes_atomically

EXIT_DURING_WRITE_SCRIPT = """
import os, pathlib, sys
from oneshot.files import atomic_path

with atomic_path(pathlib.Path(sys.argv[1])) as temporary_path:
    temporary_path.write_text("partial")
    os._exit(0)
"""


def test_atomic_path_deletes_temporary_file_only_of_dead_process(tmp_path):
    path = tmp_path / "result[1].csv"
    subprocess.run([sys.executable, "-c", EXIT_DURING_WRITE_SCRIPT, path], check=True)
    assert len(list(tmp_path.iterdir())) == 1
    with atomic_path(path) as temporary_path:
        temporary_path.write_text("outer")
        write_bytes_atomically(path, b"inner")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {path.name: "outer"}


@pytest.mark.parametrize(("error_number", "names_file"), [(errno.ENOSPC, True), (errno.ECONNRESET, False)])
def test_atomic_path_names_file_for_full_disk_and_keeps_content(tmp_path, error_number, names_file):
    path = tmp_path / "result.csv"
    path.write_text("earlier")
    with pytest.raises(OSError) as error_info, atomic_path(path) as temporary_path:
        temporary_path.write_text("partial")
        raise OSError(error_number, os.strerror(error_number))
    assert error_info.value.errno == error_number
    assert error_info.value.filename == (str(path) if names_file else None)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {path.name: "earlier"}


@pytest.mark.skipif(os.name != "posix", reason="needs HOME")
def test_expand_path_expands_home_and_keeps_unknown_user(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert expand_path("~/run") == tmp_path / "run"
    assert expand_path("~$triples.xlsx") == Path("~$triples.xlsx")
