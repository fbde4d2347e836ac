import csv
import errno
import json
import zipfile

import openpyxl
import pandas as pd
import pyarrow.parquet as pq
import pytest

from oneshot import OneshotError, save_table
from oneshot.report import table_writer

TEXT_NAMES = [
    "007",
    "NA",
    "北京",
    "a,b",
    "a\tb",
    '"Weird Al',
    "<r>x</r>",
    "{=1}",
    "http://a.org",
    "-5",
    "a=1",
    "'tis",
]
FORMULA_NAMES = ["=1+1", "+A1", "-1+1", "@SUM(1)", "'@home", "''=1"]
TABLE = pd.DataFrame(
    {
        "head": TEXT_NAMES + FORMULA_NAMES,
        "relation": "r",
        "tail": "t",
        "rank": 1,
        "score": -0.5,
        "known": False,
        "probability": 0.5,
    }
)
PARTS = [TABLE[:0], TABLE[:3], TABLE[3:]]


@pytest.mark.parametrize(("suffix", "delimiter"), [(".csv", ","), (".tsv", "\t")])
def test_delimited_file_preserves_names_and_escapes_formulas(tmp_path, suffix, delimiter):
    path = tmp_path / f"answers{suffix}"
    save_table(iter(PARTS), path)
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file, delimiter=delimiter))
    assert [row["head"] for row in rows] == TEXT_NAMES + [f"'{name}" for name in FORMULA_NAMES]
    assert {row["score"] for row in rows} == {"-0.5"}


def test_delimited_file_escapes_formulas_in_categorical_column(tmp_path):
    save_table(TABLE.astype({"head": "category"}), tmp_path / "answers.csv")
    assert "\n'=1+1," in (tmp_path / "answers.csv").read_text(encoding="utf-8")


@pytest.mark.parametrize("name_dtype", [object, "string"])
def test_parquet_preserves_names_and_types_in_one_row_group_per_part(tmp_path, name_dtype):
    path = tmp_path / "answers.parquet"
    save_table((part.astype({"head": name_dtype}) for part in PARTS), path)
    file = pq.ParquetFile(path)
    assert file.read().to_pylist() == TABLE.to_dict("records")
    assert list(map(str, file.schema_arrow.types[3:])) == ["int64", "double", "bool", "double"]
    assert file.metadata.row_group(file.num_row_groups - 1).num_rows == len(PARTS[-1])


def test_json_preserves_all_names(tmp_path):
    save_table(iter(PARTS), tmp_path / "answers.json")
    assert json.loads((tmp_path / "answers.json").read_text()) == TABLE.to_dict("records")


def test_workbook_preserves_all_names_as_text(tmp_path):
    save_table(iter(PARTS), tmp_path / "answers.xlsx")
    header, *rows = openpyxl.load_workbook(tmp_path / "answers.xlsx").active
    assert [cell.value for cell in header] == list(TABLE)
    assert [[cell.value for cell in row] for row in rows] == TABLE.to_numpy().tolist()
    assert {row[0].data_type for row in rows} == {"s"}


@pytest.mark.parametrize("suffix", table_writer.TABLE_SUFFIXES)
def test_save_table_replaces_earlier_result_atomically(tmp_path, suffix):
    def iter_interrupted_parts():
        yield TABLE
        raise KeyboardInterrupt

    path = tmp_path / f"answers{suffix}"
    for row_count in range(3):
        save_table(TABLE[:row_count], path)
    original_content = path.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        save_table(iter_interrupted_parts(), path)
    assert path.read_bytes() == original_content
    assert list(tmp_path.iterdir()) == [path]


def test_workbook_raises_os_error_on_full_disk(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(zipfile.ZipFile, "write", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        save_table(TABLE, tmp_path / "answers.xlsx")
    assert not list(tmp_path.iterdir())


def test_workbook_rejects_table_above_row_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(table_writer, "MAX_SHEET_ROWS", len(TABLE))
    with pytest.raises(OneshotError, match=r"as \.csv"):
        save_table(PARTS, tmp_path / "answers.xlsx")
