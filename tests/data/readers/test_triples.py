import csv
import gzip
import io

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from oneshot.data.readers import table, text_stream
from oneshot.data.readers.options import ReadOptions
from oneshot.data.readers.triples import read_triples
from oneshot.errors import OneshotError

ROWS = [
    ["NA", "is", "null"],
    ["nan", "is", "None"],
    ["007", "is", "7"],
    ["7.0", "is", "1e3"],
    ["New York", "located in", "United States"],
    ["Paris, Texas", "located in", "United States"],
    ["北京", "located in", "a;b|c"],
    ['"Heroes"', "is", "Heroes"],
    ['"Weird Al', "is", '12"'],
    ["#1", "is", "back\\slash"],
]
TSV = "".join("\t".join(row) + "\n" for row in ROWS)
HEADER = ["head", "relation", "tail"]
FRAME = pd.DataFrame(ROWS, columns=HEADER)


def format_delimited(rows, delimiter=",", **options):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, **options).writerows(rows)
    return file.getvalue()


def read_rows(source, **options):
    triples = read_triples(source, ReadOptions(**options))
    return [triples.table.get_row(row) for row in range(len(triples.table))]


EQUIVALENT_FILES = {
    "tabs": TSV,
    "commas": format_delimited(ROWS),
    "semicolons": format_delimited(ROWS, ";"),
    "bars": format_delimited(ROWS, "|"),
    "tabs, all quoted": format_delimited([HEADER, *ROWS], "\t", quoting=csv.QUOTE_ALL),
    "byte-order mark and CRLF": "\ufeff" + TSV.replace("\n", "\r\n"),
    "carriage returns": TSV.replace("\n", "\r"),
    "blank lines": "\n\t\t\t\t\t\n" + TSV.replace("\n", "\n\n \n"),
    "no last newline": TSV[:-1],
    "gzip": gzip.compress(TSV.encode()),
    "padding": TSV.replace("\t", "  \t ").replace("\n", " \t\n"),
    "space before a quote": format_delimited(ROWS).replace(',"', ', "'),
    "header": "Subject\tPredicate\tObject\n" + TSV,
    "repeated header": format_delimited([HEADER, *ROWS[:4], HEADER, *ROWS[4:]]),
    "title": format_delimited([["My facts", "", ""], ["Exported", "today"], [], HEADER, *ROWS]),
    "title without header": "My facts\n" + TSV,
    "header order": format_delimited([["head_id", "Tail ID", "type"], *([h, t, r] for h, r, t in ROWS)]),
    "index": format_delimited([["", *HEADER], *([3 * i, *row] for i, row in enumerate(ROWS))]),
    "index without header": format_delimited([i, *row] for i, row in enumerate(ROWS)),
    "index under unknown header": format_delimited(
        [["", 0, 1, 2], *([i, *row] for i, row in enumerate(ROWS))]
    ),
    "other columns": format_delimited(
        [["source", *HEADER, "note"], *(["web", *row, "two\nlines"] for row in ROWS)]
    ),
    "tabs, from pandas": format_delimited(ROWS, "\t"),
    "tabs, text quoted": format_delimited(
        [["", *HEADER], *([i, *row] for i, row in enumerate(ROWS))], "\t", quoting=csv.QUOTE_NONNUMERIC
    ),
    "tabs, quoted below a title and a bare header": "My graph\nh\tr\tt\n"
    + format_delimited(ROWS, "\t", quoting=csv.QUOTE_ALL),
    "shuffled index": FRAME.set_axis(list("abc"), axis=1).set_axis(range(30, 0, -3)).to_csv(),
    "index read and saved again": FRAME.reset_index(names="Unnamed: 0").to_csv(),
    "row numbers of R": format_delimited([HEADER, *([i, *row] for i, row in enumerate(ROWS, 1))]),
    "types beside the endpoints": format_delimited(
        [
            ["source_type", "source_node_id", "relation", "target_type", "target_node_id"],
            *(["x", h, r, "y", t] for h, r, t in ROWS),
        ]
    ),
    "long notes": FRAME.assign(note="a\n" * 25 + "b").to_csv(index=False),
    "Parquet": FRAME.to_parquet(),
    "Parquet, gzipped": gzip.compress(
        FRAME.set_axis(list("abc"), axis=1).set_axis([*range(9), 77]).to_parquet()
    ),
    "Parquet, other columns": FRAME.astype("category")
    .assign(more=[[1, 2]] * 10, raw=b"\xff")
    .iloc[:, ::-1]
    .to_parquet(),
    "empty first column": format_delimited(["", *row] for row in ROWS),
}


@pytest.fixture(params=["one block", "many blocks"])
def block_size(request, monkeypatch):
    """Runs a test with the default sizes, and with tiny blocks that imitate parsing a large file."""
    if request.param == "many blocks":
        monkeypatch.setattr(text_stream, "_BLOCK_SIZE", 90)
        monkeypatch.setattr(table, "_BATCH_BYTES", 1)


@pytest.mark.usefixtures("block_size")
@pytest.mark.parametrize("case", EQUIVALENT_FILES)
def test_read_triples_gives_same_result_for_every_format(write_file, case):
    assert read_rows(write_file("f.txt", EQUIVALENT_FILES[case])) == ROWS


LONG_CSV = "a,r,b\nb,r,c\n" * 200
INVALID_FILES = {
    "two fields": ("a\tr\tb\n\nb\tr\n", r"f\.txt, line 3: .*only 'b', 'r'"),
    "two fields first": ("a\tr\nb\tr\tc\n", "line 1: "),
    "two fields after a long note": ('s,p,o,note\na,r,b,"x\ny"\nb,r\n', "line 4: "),
    "two fields late": (LONG_CSV + "a,r\n", "line 401: "),
    "two fields below a long note": ('s,p,o,note\na,r,b,"' + "x\n" * 200 + '"\nb,r\n', "line 203: "),
    "Latin-1 late": ((LONG_CSV + "Zoë,r,b\n").encode("latin-1"), "line 401: .*UTF-8"),
    "open quote late": (LONG_CSV + '"a,r,b\n' + LONG_CSV, "line 401: a quote opens"),
    "missing in Parquet": (FRAME.replace("7", None).to_parquet(), "row 3: "),
    "empty field": ("a,r,b\nb,,c\n", "line 2: "),
    "four fields": ("a,r,b\nb,r,c\nParis, Texas,r,d\n", "line 3 has more than 3 fields"),
    "four fields late": (LONG_CSV + "Paris, Texas,r,d\n", "line 401 has more than 3 fields"),
    "open quote": ('a,r,b\n"Weird Al,r,c\nb,r,c\n', "line 2: a quote opens"),
    "quote that spans lines": ('a,r,b\nb,r,"Weird Al\nb,r,12"\n', "line 2: .*line break"),
    "two delimiters": ("a;b,c;d,e\n", "could be the separator"),
    "one very wide line": ("a,r,b," * 400, "one triple on each line"),
    "four columns": ("a,r,b,0.5\nb,r,c,0.1\n", "more than 3 fields.*--columns"),
    "unknown header": ("drug,effect,illness\n" + LONG_CSV, "line 1 may be a header.*--header.*--no-header"),
    "half-known header": ("Drug,Relation,Illness\na,r,b\n", "--header"),
    "triple above a header": ("a,r,b\nhead,relation,tail\nb,r,c\n", "line 2 may be a header"),
    "header word as a relation": ("source,type,target\nriver,type,water\n", "line 1 may be a header"),
    "years beside the endpoints": (
        "source,relation,target,start,end\na,r,b,1,2\n",
        "'source' or 'start' could be the head",
    ),
    "two words for a relation": ("Source,Target,Type,Label\na,b,x,r\n", "'Type' or 'Label'"),
    "a column between the endpoints": ("head,how,tail,label\na,r,b,1\n", "relation, which may be 'how'"),
    "a broken first line": ("a r c\n" + LONG_CSV, "line 1: "),
    "header words as names": ("source,type,target\nsource,type,water\n", "line 1 may be a header"),
    "swapped columns of a dense graph": ("a,b,r\nb,c,r\nc,a,r\n", "an entity column.*--columns"),
    "the header of pandas above numbers": ("0,1,2\n0,r,2\n2,r,1\n", "line 1 may be a header"),
    "tail column name before the head": (
        pd.DataFrame(ROWS, columns=["object", "property", "value"]).to_parquet(),
        "No titles identify the head and tail",
    ),
    "swapped columns": ("a,b,r\na,c,r\nb,d,r\n", "an entity column.*--columns"),
    "empty": ("\n \n", "is empty"),
    "only delimiters": (",,", "is empty"),
    "only a header": ("head,relation,tail\n", "nothing below"),
    "Latin-1": ("a,r,b\nZoë,r,b\n".encode("latin-1"), "line 2: .*UTF-8"),
    "UTF-16": ("a,r,b\n".encode("utf-16-le"), "UTF-8"),
    "truncated gzip": (gzip.compress(TSV.encode())[:-12], "incomplete gzip"),
    "Parquet": (b"PAR1\x15\x04\0", "Parquet"),
    "spreadsheet": (b"PK\x03\x04\x14", "spreadsheet"),
    "N-Triples": ('# dump\n<a:x> <a:p> "one" .\n<a:x> <a:p> .\n', "line 3 is not valid N-Triples"),
}


@pytest.mark.usefixtures("block_size")
@pytest.mark.parametrize("case", INVALID_FILES)
def test_read_triples_reports_invalid_file(write_file, case):
    content, message = INVALID_FILES[case]
    with pytest.raises(OneshotError, match=message):
        read_rows(write_file("f.txt", content))


@pytest.mark.parametrize(
    ("content", "options", "expected_row"),
    [
        ("drug,effect,illness\n" + LONG_CSV, {"header": True}, ["a", "r", "b"]),
        ("drug,effect,illness\n" + LONG_CSV, {"header": False}, ["drug", "effect", "illness"]),
        ("Relation,Drug,Illness\nr,a,b\n", {"columns": "head=Drug,relation=1,tail=Illness"}, ["a", "r", "b"]),
        ("Facts, 3 May, 2024\nhead,relation,tail\na,r,b\n", {"header": True}, ["a", "r", "b"]),
        ("a,b,r\na,c,r\nb,d,r\n", {"columns": "head,tail,relation"}, ["a", "r", "b"]),
        ("a,b,r\na,c,r\nb,d,r\n", {"columns": "head,relation,tail"}, ["a", "b", "r"]),
        ("9,a,r,b,0.5\n4,b,r,c,0.1\n", {"columns": "_, head, relation, tail"}, ["a", "r", "b"]),
        ("river,type,water\nsource,type,target\n", {}, ["river", "type", "water"]),
        ("head,relation,tail\na,relation,b\n", {}, ["a", "relation", "b"]),
        ("e1,r,e2\ne2,r,e3\ne1,r,e3\n", {}, ["e1", "r", "e2"]),
        ("| head | relation | tail |\n|---|:--:|---|\n| a | r | b |\n", {}, ["a", "r", "b"]),
        ("source,source_type,target,type\na,x,b,r\n", {}, ["a", "r", "b"]),
        (",x,y,z\n0,a,b,r\n1,a,c,r\n", {"columns": "head,tail,relation"}, ["a", "r", "b"]),
        (",x,y,z\n0,a,b,r\n1,a,c,r\n", {"columns": "_,head,tail,relation"}, ["a", "r", "b"]),
        ("Friends of a and b\n# Version 2, draft\n" + LONG_CSV, {}, ["a", "r", "b"]),
        ("PAR1,r,b\n", {}, ["PAR1", "r", "b"]),
        ("<a>\t<r>\t<b.>\n", {}, ["<a>", "<r>", "<b.>"]),
        (LONG_CSV + "c,r,d,,\n", {}, ["a", "r", "b"]),
    ],
)
def test_read_triples_resolves_header_and_columns(write_file, content, options, expected_row):
    assert read_rows(write_file("f.txt", content), **options)[0] == expected_row


N_TRIPLES = r"""# A dump
<http://a.org/x.y> <http://a.org/p#q> <http://a.org/caf\u00E9>.

_:b1	<http://a.org/p#q>	"Dr. \"No\", a; b . # c" . # remark
_:b1 <http://a.org/p#q> "chat"@fr .
_:b1 <http://a.org/p#q> "" .
_:b1 <http://a.org/p#q> "two\nlines" .
_:b1 <http://a.org/p#q> "007"^^<http://www.w3.org/2001/XMLSchema#integer> .
"""


@pytest.mark.usefixtures("block_size")
@pytest.mark.parametrize(
    "content", [N_TRIPLES, gzip.compress(("\ufeff" + N_TRIPLES.replace("\n", "\r\n")).encode())]
)
def test_read_triples_preserves_ntriples_terms(write_file, content):
    first_row, *other_rows = read_rows(write_file("f.txt", content))
    assert first_row == ["http://a.org/x.y", "http://a.org/p#q", "http://a.org/café"]
    literals = [line.split(">", 1)[1].removesuffix(" # remark")[1:-2] for line in N_TRIPLES.splitlines()[3:]]
    assert other_rows == [["_:b1", first_row[1], literal] for literal in literals]


def test_read_triples_detects_header_in_list():
    assert read_rows([HEADER, *ROWS]) == read_rows(pd.DataFrame([HEADER, *ROWS])) == ROWS
    with pytest.raises(OneshotError, match="header=None"):
        read_rows(pd.read_csv(io.StringIO(LONG_CSV)))


def test_read_triples_preserves_digits_of_numbers(write_file):
    frame = pd.DataFrame({"head": [2**60 + 1], "relation": [b"r"], "tail": [1e10]})
    assert read_rows(write_file("f", frame.to_parquet())) == [[str(2**60 + 1), "r", "10000000000"]]


def test_read_triples_requires_all_roles_in_columns_option(write_file):
    with pytest.raises(OneshotError, match="must list the head and the tail"):
        read_rows(write_file("f.txt", TSV), columns="head,relation")


def test_read_triples_notes_skipped_lines(write_file):
    notes = read_triples(write_file("f.csv", EQUIVALENT_FILES["title"]).name).notes
    assert notes == [
        "Skipped the preamble of f.csv: 'My facts', 'Exported today'.",
        "Read 10 triples from f.csv (columns head=head, relation=relation, tail=tail), "
        "such as 'NA', 'is', 'null'.",
    ]


NAMES = st.text("ab7 .,;|\"'\\#é北", min_size=1, max_size=6).map(str.strip).filter(bool)


@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.lists(st.lists(NAMES, min_size=3, max_size=3), min_size=1, max_size=8),
    delimiter=st.sampled_from("\t,;|"),
    num_blank_lines=st.integers(0, 40),
    prefix=st.sampled_from(["", "\ufeff", "\n"]),
)
def test_read_triples_round_trips_delimited_text(write_file, rows, delimiter, num_blank_lines, prefix):
    line_end = "\r\n" * (1 + num_blank_lines)
    if delimiter == "\t" and not any('""' in name for row in rows for name in row):
        content = "".join("\t".join(row) + line_end for row in [HEADER, *rows])
    else:
        content = format_delimited([HEADER, *rows], delimiter, lineterminator=line_end)
    assert read_rows(write_file("f.txt", prefix + content)) == rows
