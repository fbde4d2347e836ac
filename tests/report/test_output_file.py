"""Every writer of a user's output path replaces its own unedited result, and nothing else."""

import os
import shutil

import pandas as pd
import pytest

from oneshot import OneshotError, OneshotWarning, save_table
from oneshot.explain.explanation import Explanation
from oneshot.report.explanation_html import HTML_SUFFIXES, write_explanation_html
from oneshot.report.plots import PLOT_SUFFIXES, plot_coverage
from oneshot.report.table_writer import TABLE_SUFFIXES
from tests.support.results import build_answer_table

TABLE = build_answer_table([("a", "r", "b"), ("a", "r", "c"), ("a", "r", "d")])


def save_result(path, version):
    """Saves a result of the kind that the suffix of `path` names. Its content depends on `version`."""
    if path.suffix in PLOT_SUFFIXES:
        plot_coverage(pd.DataFrame({0.1: [version / 10]}, index=["PPR"]), path)
    elif path.suffix in HTML_SUFFIXES:
        write_explanation_html([Explanation("a", "r", "b", version, None, known=False, paths=())], path)
    else:
        save_table(TABLE[:version], path)


@pytest.mark.parametrize("suffix", [*TABLE_SUFFIXES, ".html", *PLOT_SUFFIXES])
def test_writer_replaces_result_until_one_byte_is_edited(tmp_path, suffix):
    path = tmp_path / f"result{suffix}"
    save_result(path, version=1)
    first_content = path.read_bytes()
    save_result(path, version=2)
    assert path.read_bytes() != first_content

    original_stat = path.stat()
    edited_content = bytearray(path.read_bytes())
    edited_content[-2] ^= 1
    path.write_bytes(edited_content)
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    with pytest.raises(OneshotError, match="has been edited"):
        save_result(path, version=3)
    assert path.read_bytes() == edited_content
    assert list(tmp_path.iterdir()) == [path]


def test_save_table_protects_edit_that_equals_older_result(tmp_path):
    path = tmp_path / "answers.csv"
    save_table(TABLE[:2], path)
    shorter_content = path.read_bytes()
    save_table(TABLE, path)
    path.write_bytes(shorter_content)  # The user has deleted the last row.
    with pytest.raises(OneshotError, match="has been edited"):
        save_table(TABLE, path)


def test_save_table_protects_copy_of_result(tmp_path):
    save_table(TABLE, tmp_path / "answers.csv")
    with pytest.raises(OneshotError, match="not an earlier result"):
        save_table(TABLE, shutil.copy(tmp_path / "answers.csv", tmp_path / "backup.csv"))


@pytest.mark.parametrize("exists_before", [False, True])
def test_save_table_keeps_result_and_file_written_while_streaming(tmp_path, exists_before):
    path = tmp_path / "answers.csv"
    if exists_before:
        save_table(TABLE, path)

    def iter_parts_and_edit_file():
        yield TABLE
        path.write_text("my notes")

    (tmp_path / "answers.new-1.csv").write_text("my other notes")
    with pytest.raises(OneshotError, match=r"The result is saved as .*answers\.new-2\.csv"):
        save_table(iter_parts_and_edit_file(), path)
    assert path.read_text() == "my notes"
    assert (tmp_path / "answers.new-1.csv").read_text() == "my other notes"
    assert len(pd.read_csv(tmp_path / "answers.new-2.csv")) == len(TABLE)
    assert len(list(tmp_path.iterdir())) == 3


def test_save_table_rejects_path_before_computing_parts(tmp_path):
    (tmp_path / "notes.csv").write_text("my notes")
    (tmp_path / "directory.csv").mkdir()
    parts = iter([TABLE])
    for name, expected_message in [
        ("notes.csv", "not an earlier result"),
        ("directory.csv", "not a regular file"),
        ("missing/answers.csv", "no directory"),
        ("answers.xls", "must end in one of"),
    ]:
        with pytest.raises(OneshotError, match=expected_message):
            save_table(parts, tmp_path / name)
    assert next(parts) is TABLE


def test_save_table_recognizes_result_through_link_and_relative_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    target_path = tmp_path / "target.csv"
    target_path.touch()  # An empty file, as `mktemp` creates it, holds no work.
    link_path = tmp_path / "link.csv"
    link_path.symlink_to(target_path)
    for row_count, path in enumerate([link_path, "target.csv", link_path], 1):
        save_table(TABLE[:row_count], path)
        assert len(pd.read_csv(target_path)) == row_count
    assert link_path.is_symlink()


def test_save_table_saves_and_protects_result_without_state_directory(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    path = tmp_path / "answers.csv"
    with pytest.warns(OneshotWarning, match="XDG_STATE_HOME"):
        save_table(TABLE, path)
    with pytest.raises(OneshotError, match="not an earlier result"):
        save_table(TABLE[:1], path)
    assert len(pd.read_csv(path)) == len(TABLE)
