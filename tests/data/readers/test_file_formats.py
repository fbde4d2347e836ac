"""Each format, compression and encoding gives the expected table of strings, or a clear error."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import uuid
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oneshot.data import load_dataset
from oneshot.data.readers import compression, delimited, text_stream
from oneshot.data.readers.formats import read_table
from oneshot.errors import OneshotError

ROLES = ["head", "relation", "tail"]
ROWS = [["NA", "is", "007"], ["Zoë", "lives in", "Paris, Texas"], ["7.0", "is", '12"']]
TSV = "".join("\t".join(row) + "\n" for row in ROWS)
RECORDS = [dict(zip(ROLES, row, strict=True)) for row in ROWS]


def read_rows(path, **options):
    table = read_table(path, min_fields=2, **options)
    return [table.get_row(row) for row in range(len(table))]


def create_zip(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def create_workbook(hidden=(), **rows_by_sheet):
    workbook = openpyxl.Workbook()  # Its first worksheet stays empty.
    for title, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(title)
        sheet.sheet_state = "hidden" if title in hidden else "visible"
        for row in rows:
            sheet.append(row)
    file = io.BytesIO()
    workbook.save(file)
    return file.getvalue()


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lambda content: lzma.compress(content, preset=0),
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
    "zip": lambda content: create_zip({"d/": b"", "d/f.txt": content, "__MACOSX/d/._f.txt": b"\0"}),
}
ENCODED_ROWS = {
    "text": TSV.encode(),
    "JSON Lines of objects": "\n\n".join(map(json.dumps, RECORDS)).encode(),
    "JSON Lines of arrays": "\n".join(map(json.dumps, ROWS)).encode(),
    "JSON array": json.dumps(RECORDS, indent=1).encode(),
    "Excel": create_workbook(notes=[["a note"]], edges=ROWS, old=ROWS[:1], hidden=["old"]),
    "Parquet": pd.DataFrame(RECORDS).to_parquet(),
}


@pytest.mark.parametrize("codec", [None, *COMPRESSORS])
@pytest.mark.parametrize("case", ENCODED_ROWS)
def test_read_table_reads_every_format_with_every_compression(write_file, case, codec):
    content = COMPRESSORS[codec](ENCODED_ROWS[case]) if codec else ENCODED_ROWS[case]
    assert read_rows(write_file("f", content)) == ROWS


@pytest.mark.parametrize("codec", ["gz", "bz2", "xz", "zst"])
def test_read_table_reads_concatenated_streams(write_file, codec):
    assert read_rows(write_file("f", COMPRESSORS[codec](TSV.encode()) * 2)) == ROWS * 2


@pytest.mark.parametrize("codec", COMPRESSORS)
def test_read_table_rejects_truncated_compressed_file(write_file, codec):
    with pytest.raises(OneshotError, match=r"damaged or incomplete|as a zip archive"):
        read_rows(write_file("f", COMPRESSORS[codec](TSV.encode() * 50)[:-12]))


@pytest.mark.parametrize("codec", COMPRESSORS)
@pytest.mark.parametrize("prefix", [b"", b"PAR1\0"], ids=["text", "Parquet"])
def test_read_table_rejects_decompression_bomb(write_file, monkeypatch, codec, prefix):
    monkeypatch.setattr(compression, "_MAX_UNCHECKED_BYTES", 10_000)
    with pytest.raises(OneshotError, match="more than 200 times its size"):
        read_rows(write_file("f", COMPRESSORS[codec](prefix + b"a,a,a\n" * 50_000)))


def test_read_table_rejects_workbook_decompression_bomb(write_file):
    with pytest.raises(OneshotError, match="more than 200 times its size"):
        read_rows(write_file("f.xlsx", create_zip({"[Content_Types].xml": b" " * (33 << 20)})))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be", "utf-8-sig"])
def test_read_table_passes_encoding_to_decoder(write_file, encoding):
    assert read_rows(write_file("f", gzip.compress(TSV.encode(encoding))), encoding=encoding) == ROWS


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        (TSV.encode("cp1252"), None, "line 2: this is not UTF-8 text.*--encoding"),
        (TSV.encode("utf-16"), None, "not UTF-8 text.*--encoding utf-16"),
        (TSV.encode(), "ascii", "line 2: this is not ascii text"),
        (TSV.encode("utf-16")[:-1], "utf-16", "not utf-16 text"),
        (TSV, "latin-99", "--encoding must name a text encoding.*'latin-99'"),
        (TSV, "hex", "--encoding must name a text encoding"),
    ],
)
def test_read_table_offers_encoding_for_undecodable_text(write_file, content, encoding, message):
    with pytest.raises(OneshotError, match=message):
        read_rows(write_file("f", content), encoding=encoding)


@pytest.mark.parametrize(
    ("content", "expected_rows"),
    [
        ("a r b\n  b   r c,d \nc r a\n", [["a", "r", "b"], ["b", "r", "c,d"], ["c", "r", "a"]]),
        ('"New York" in USA\nOhio in USA\n', [["New York", "in", "USA"], ["Ohio", "in", "USA"]]),
        ("2\n0 1 0\n1 2 0\n", [["0", "1", "0"], ["1", "2", "0"]]),
        ("New York,Los Angeles\nSan Jose,El Paso\n", [["New York", "Los Angeles"], ["San Jose", "El Paso"]]),
        ("a, b;r;c\nd, e;r;f\n", [["a, b", "r", "c"], ["d, e", "r", "f"]]),
        ("a,r,b\nb,r,c,since,1990\n", [["a", "r", "b", "", ""], ["b", "r", "c", "since", "1990"]]),
        ('a,r,"' + "x" * 200_000 + '"\n', [["a", "r", "x" * 200_000]]),
    ],
    ids=["spaces", "quoted spaces", "count line", "pairs", "commas in names", "qualifiers", "long field"],
)
def test_read_table_splits_delimited_text(write_file, content, expected_rows):
    field_size_limit = csv.field_size_limit()
    assert read_rows(write_file("f", content)) == expected_rows
    assert csv.field_size_limit() == field_size_limit


def test_read_table_unescapes_formulas_only_in_results(write_file):
    header = "head\trelation\ttail\trank\tscore\tknown\tprobability\n"
    row = "'@home\t''=r\t\"a\tb\"\t1\t0\tFalse\t0\n"
    assert read_rows(write_file("f", header + row))[1][:3] == ["@home", "'=r", "a\tb"]
    assert read_rows(write_file("f", row))[0][:3] == ["'@home", "''=r", '"a']


NAMESPACE = "http://example.org/"
RDF_DOCUMENTS = {
    "Turtle": f'# A dump\n@prefix x: <{NAMESPACE}> .\nx:a x:knows x:b ;\n  x:name "Zoë"@fr ;\n  x:has [] .\n',
    "RDF/XML": f"""<?xml version="1.0" encoding="ISO-8859-1"?>
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#" xmlns:x="{NAMESPACE}">
  <rdf:Description rdf:about="{NAMESPACE}a">
    <x:knows rdf:resource="{NAMESPACE}b"/>
    <x:name xml:lang="fr">Zoë</x:name>
    <x:has rdf:parseType="Resource"/>
  </rdf:Description>
</rdf:RDF>
""",
}


@pytest.mark.parametrize("syntax", RDF_DOCUMENTS)
def test_read_table_reads_rdf_with_stable_blank_node_names(write_file, monkeypatch, syntax):
    monkeypatch.setattr(text_stream, "_BLOCK_SIZE", 90)
    assert read_rows(write_file("f", RDF_DOCUMENTS[syntax].encode("latin-1")), encoding="latin-1") == [
        [f"{NAMESPACE}a", f"{NAMESPACE}knows", f"{NAMESPACE}b"],
        [f"{NAMESPACE}a", f"{NAMESPACE}name", '"Zoë"@fr'],
        [f"{NAMESPACE}a", f"{NAMESPACE}has", "_:f-1"],
    ]


def test_read_table_uses_extension_of_zip_member(write_file):
    path = write_file("f.zip", create_zip({"f.ttl": "<a> <r> <b> ,\n<c> ;\n<s> <d> .\n"}))
    assert read_rows(path) == [["a", "r", "b"], ["a", "r", "c"], ["a", "s", "d"]]


def test_read_table_aligns_json_keys_and_keeps_digits(write_file):
    lines = '{"a": 12345678901234567891, "b": "2020-01-01"}\n{"c": false, "b": null, "a": 1.50}\n'
    path = write_file("f", lines)
    assert read_table(path, 2).column_names == ["a", "b", "c"]
    assert read_rows(path) == [["12345678901234567891", "2020-01-01", ""], ["1.50", "", "False"]]


def test_read_table_formats_excel_cells(write_file):
    path = write_file("f.xlsx", create_workbook(a=[[], [7, 2.5, "007", True, datetime.date(2020, 1, 2)]]))
    assert read_rows(path) == [["7", "2.5", "007", "True", "2020-01-02"]]
    assert read_table(path, 2).format_location(0).endswith("row 2")


def test_read_table_converts_arrow_view_and_uuid_columns(write_file, tmp_path):
    identifier = uuid.UUID(int=2**127 + 5)
    table = pa.table(
        {
            "name": pa.array(["a", None], pa.string_view()),
            "bytes": pa.array([b"b", b"c"], pa.binary_view()),
            "id": pa.array([identifier.bytes, None], pa.uuid()),
        }
    )
    pq.write_table(table, tmp_path / "f")
    for source in (tmp_path / "f", table.to_pandas(types_mapper=pd.ArrowDtype)):
        assert read_rows(source) == [["a", "b", str(identifier)], ["", "c", ""]]


def test_load_dataset_rejects_nested_value_only_if_used(write_file, rows, get_named_triples):
    frame = pd.DataFrame(rows, columns=ROLES).assign(sources=[["a", "b"]] * len(rows))
    for content in (frame.to_parquet(), frame.to_json(orient="records", lines=True)):
        assert sorted(get_named_triples(load_dataset(write_file("f", content)))) == sorted(rows)
        with pytest.raises(OneshotError, match="a list or an object"):
            load_dataset("f", columns="head=head,relation=relation,tail=sources")


@pytest.mark.parametrize("partition_columns", [None, ["relation"]])
def test_load_dataset_reads_parquet_directory(write_file, rows, get_named_triples, partition_columns):
    rows = [[head, {"r0": "007", "r1": "7"}[relation], tail] for head, relation, tail in rows]
    for part in (rows[:20], rows[20:]):
        pq.write_to_dataset(pa.table(pd.DataFrame(part, columns=ROLES)), "edges", partition_columns)
    write_file("edges/_SUCCESS", "")
    assert sorted(get_named_triples(load_dataset("edges"))) == sorted(rows)


@pytest.mark.parametrize(
    ("other_name", "other_columns", "message"),
    [("test-00000.parquet", ROLES, "--valid and --test"), ("nodes.parquet", list("abc"), "has the columns")],
)
def test_load_dataset_does_not_merge_unrelated_parquet_files(
    write_file, rows, other_name, other_columns, message
):
    write_file("a/edges.parquet", pd.DataFrame(rows, columns=ROLES).to_parquet())
    write_file(f"a/{other_name}", pd.DataFrame(rows, columns=other_columns).to_parquet())
    with pytest.raises(OneshotError, match=message):
        load_dataset("a")


INVALID_FILES = {
    "spaces in a name": ("a r b\nb r c\nNew York r c\n", "line 3: expected 3 space-separated fields"),
    "open quote in an extra field": ('a,r,b\nb,r,c,"x\nc,r,d\n', "line 2: a quote opens"),
    "zip of two files": (create_zip({"a.csv": TSV, "b.csv": TSV}), "2 files .*'a.csv', 'b.csv'"),
    "two worksheets": (create_workbook(nodes=ROWS, edges=ROWS), "worksheets 'nodes', 'edges'"),
    "empty workbook": (create_workbook(), "is empty"),
    "corrupt workbook": (create_zip({"[Content_Types].xml": "<"}), "as an .xlsx spreadsheet"),
    "xls": (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", r"is an \.xls"),
    "GraphML": ('<?xml version="1.0"?>\n<graphml/>\n', "XML other than RDF/XML"),
    "Turtle": ("@prefix x: <http://a.org/> .\n\nx:a y:b x:c .\n", "line 3 is not valid Turtle"),
    "truncated RDF/XML": (RDF_DOCUMENTS["RDF/XML"].split("    <x:name")[0], "not valid RDF/XML"),
    "XML entity expansion": (
        '<!DOCTYPE r [<!ENTITY a "'
        + "a" * 100
        + '"><!ENTITY b "'
        + "&a;" * 100
        + '">]>\n'
        + RDF_DOCUMENTS["RDF/XML"].partition("\n")[2],
        "entity 'b' expands to more than",
    ),
    "truncated JSON": ('{"a": 1}\n\n{"a": ', "line 3 is not valid JSON"),
    "mixed JSON": ('{"a": 1}\n["a"]\n', "line 2: expected a JSON object"),
    "JSON surrogate": ('{"a": "\\ud800"}\n', "not a Unicode character"),
}


@pytest.mark.parametrize("case", INVALID_FILES)
def test_read_table_reports_invalid_file(write_file, case):
    content, message = INVALID_FILES[case]
    with pytest.raises(OneshotError, match=message):
        read_rows(write_file("f", content))


def test_load_dataset_rejects_carriage_return_in_name(write_file, rows):
    rows[3][2] = "two\rlines"
    json_path = write_file("f.jsonl", "\n".join(map(json.dumps, rows)))
    for source in (pd.DataFrame(rows, columns=ROLES), json_path):
        with pytest.raises(OneshotError, match="line break"):
            load_dataset(source)


@settings(max_examples=200, deadline=None)
@given(text=st.text('a,," \n', max_size=14), uses_quotes=st.booleans())
def test_regular_row_parser_matches_general_parser(text, uses_quotes):
    content = f"{text}\n".encode()
    rows, line_offsets, incomplete_row = delimited._parse_any_rows(content, ",", uses_quotes)
    if columns := delimited._parse_regular_rows(content, ",", uses_quotes):
        assert (incomplete_row, line_offsets.tolist()) == (b"", list(range(content.count(b"\n") + 1)))
        expected_rows = [row if any(row) else [""] * len(columns) for row in rows.to_pylist()]
        actual_rows = zip(*(column.to_pylist() for column in columns), strict=True)
        assert [[*map(str.strip, row)] for row in actual_rows] == [
            [*map(str.strip, row)] for row in expected_rows
        ]
