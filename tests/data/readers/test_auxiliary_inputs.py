"""Tests of the readers for queries, candidates, labels and extra triples."""

import csv
import gzip

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from oneshot.data import Vocabulary
from oneshot.data.readers.candidates import read_candidates
from oneshot.data.readers.extra_triples import read_extra_triples
from oneshot.data.readers.labels import add_labels
from oneshot.data.readers.options import ReadOptions
from oneshot.data.readers.queries import read_queries
from oneshot.errors import OneshotError

ENTITIES = [
    "Paris",
    "Texas",
    "Paris, Texas",
    "007",
    "7",
    "NA",
    "北京",
    '"Heroes"',
    "Heroes",
    "e1",
    "=1+1",
    "1",
    "0",
]
VOCABULARY = Vocabulary(ENTITIES, ["in", "r", "type"], {"007": "Bond", "7": "twin", "NA": "twin"})
QUERIES = [["Paris, Texas", "in", "?"], ["?", "r", "007"], ["NA", "type", "北京"]]
CSV = '"Paris, Texas",in,?\n?,r,007\nNA,type,北京\n'


def read_named_queries(source, relation=None, **options):
    ids = read_queries(VOCABULARY, source, relation, ReadOptions(**options)).ids.tolist()
    return [[[*ENTITIES, "?"][h], VOCABULARY.relations[r], [*ENTITIES, "?"][t]] for h, r, t in ids]


@pytest.mark.parametrize(
    "content",
    [
        QUERIES,
        CSV,
        CSV.replace("?", "").replace("in,", "in"),
        "Paris, Texas;in;?\n?;r;Bond\nNA;type;北京",
        "Paris, Texas | in \n | r | 007\nNA | type | 北京\n",
        '"Paris, Texas"\tin\n\tr\t007\nNA\ttype\t北京\n',
        gzip.compress(("\ufeff" + CSV.replace("\n", "\r\n\r\n")).encode()),
        "My queries\n\nsubject,predicate,object\n" + CSV,
        'tail,note,head,relation\n,x,"Paris, Texas",in\n007,y,,r\n北京,z,NA,type\n',
        "source,relation,disease\n" + CSV,
        pd.DataFrame(QUERIES, columns=["head", "relation", "tail"]).to_csv(),
        pd.DataFrame(QUERIES).to_csv(),
        pd.DataFrame(QUERIES).to_csv(header=False),
        pd.DataFrame(QUERIES, columns=list("abc")).replace("?", None).to_parquet(),
    ],
)
def test_read_queries_gives_same_result_for_every_format(write_file, content):
    assert read_named_queries(write_file("q.txt", content)) == QUERIES


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("e1\tr\n", {}, ["e1", "r", "?"]),
        ("Paris, Texas;in\n", {}, ["Paris, Texas", "in", "?"]),
        ("r,007\n", {}, ["?", "r", "007"]),
        ("tail,relation\n007,r\n", {}, ["?", "r", "007"]),
        (",head,relation\n0,7,r\n1,7,r\n", {}, ["7", "r", "?"]),
        ("007,r\n", {"columns": "tail,relation"}, ["?", "r", "007"]),
        ("drug,effect\n007,r\n", {"header": True}, ["007", "r", "?"]),
        ("007,r\n", {"header": True}, ["007", "r", "?"]),
        ("head,type,tail\n007,r,\n", {"header": True}, ["007", "r", "?"]),
        ("Paris, Texas\n007\n", {"relation": "in"}, ["Paris, Texas", "in", "?"]),
        ("e1\n", {"relation": "in"}, ["e1", "in", "?"]),
        ("tail\n007\n", {"relation": "in"}, ["?", "in", "007"]),
        ("Paris,Texas\n", {"relation": "in"}, ["Paris", "in", "Texas"]),
        ("person,relation,tail\nParis,in,Texas\n", {}, ["Paris", "in", "Texas"]),
        ("drug,target\nParis,Texas\n", {"relation": "in"}, ["Paris", "in", "Texas"]),
        ("head,how\nParis,r\n", {"relation": "in"}, ["Paris", "r", "?"]),
        ("head,relation,note\nParis,r,soon\n", {}, ["Paris", "r", "?"]),
        ("name\nParis\n", {"relation": "in"}, ["Paris", "in", "?"]),
        (",0\n0,Paris\n1,Texas\n", {"relation": "in"}, ["Paris", "in", "?"]),
        ("?,Texas\n", {"relation": "in"}, ["?", "in", "Texas"]),
        ("t,p\nTexas,in\n", {}, ["?", "in", "Texas"]),
        (",in,Texas\n", {}, ["?", "in", "Texas"]),
        ("Paris,r\n", {"relation": "in"}, ["Paris", "r", "?"]),
        ("'=1+1,r\n", {}, ["=1+1", "r", "?"]),
        ('"Heroes"\tr\tHeroes\n', {}, ['"Heroes"', "r", "Heroes"]),
        ("<Paris> <in> <Texas> .\n", {}, ["Paris", "in", "Texas"]),
    ],
)
def test_read_queries_infers_missing_columns(write_file, content, options, expected):
    assert read_named_queries(write_file("q.txt", content), **options)[0] == expected


def test_vocabulary_matches_other_unicode_form():
    composed, decomposed = "Zoë O'Neil", "Zoe\u0308\xa0O\u2019Neil"
    for stored, query in ((composed, decomposed), (decomposed, composed)):
        assert Vocabulary(["a", stored], ["r"]).entity_id(query) == 1
        assert Vocabulary(["a", "b"], ["r"], {"b": stored}).entity_id(query) == 1
        assert Vocabulary(["a"], ["r", stored]).relation_id(query) == 1
    vocabulary = Vocabulary([composed, "é", decomposed], ["r"])
    assert [vocabulary.entity_id(composed), vocabulary.entity_id(decomposed)] == [0, 2]
    assert vocabulary.find_confusable_names() == [[composed, decomposed]]


def test_read_extra_triples_treats_quoted_name_as_new_entity():
    assert read_extra_triples(VOCABULARY, [('"Paris"', "r", "Paris")])[1].ids.tolist() == [[13, 1, 0]]


def test_readers_distinguish_numeric_names_from_row_numbers(write_file):
    vocabulary = Vocabulary(list(map(str, range(40))), ["0", "1", "2"])
    assert read_queries(vocabulary, [(1, 2), (2, 30)], "0").ids.tolist() == [[1, 0, 2], [2, 0, 30]]
    assert read_queries(vocabulary, [0, 1, 17], "2").ids.tolist() == [[0, 2, -1], [1, 2, -1], [17, 2, -1]]
    assert read_queries(vocabulary, pd.Series([5], name="tail"), "2").ids.tolist() == [[-1, 2, 5]]
    assert read_queries(vocabulary, [(1, 2)]).ids.tolist() == [[1, 2, -1]]
    indexed_file = write_file("f.csv", ",id,name\n4,30,a\n9,31,b\n")
    assert read_candidates(vocabulary, indexed_file).ids.tolist() == [30, 31]
    for labels in (indexed_file, pd.Series({30: "a", 31: "b"}), write_file("g.csv", ",name\n30,a\n31,b\n")):
        assert add_labels(vocabulary, labels)[0].labels == {"30": "a", "31": "b"}
    assert add_labels(vocabulary, write_file("h.tsv", "0\ta\n1\tb\n"))[0].labels == {"0": "a", "1": "b"}


ENTITY_NAME_SETS = [
    list(map(str, range(9))),
    [f"e{i}" for i in range(9)],
    ["NA", "a,b", "x;y", '12"', "name", "head", "0"],
]


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(ENTITY_NAME_SETS),
    st.sampled_from([["0", "1"], ["r", "type"]]),
    st.lists(
        st.tuples(st.integers(-1, 6), st.integers(0, 1), st.integers(0, 6), st.booleans()),
        min_size=1,
        max_size=8,
    ),
    st.sampled_from("\t,;|"),
    st.sampled_from(["bare", "header", "preamble", "index"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_read_queries_round_trips_pandas_csv(
    write_file, entities, relations, samples, delimiter, layout, quoting
):
    ids = [[t, r, h] if flipped else [h, r, t] for h, r, t, flipped in samples]
    rows = [([*entities, ""][h], relations[r], [*entities, ""][t]) for h, r, t in ids]
    frame = pd.DataFrame(rows, columns=["head", "relation", "tail"], index=range(90, 90 - len(rows), -1))
    csv_text = frame.to_csv(sep=delimiter, header=layout != "bare", index=layout == "index", quoting=quoting)
    preamble = "My export\n" if layout == "preamble" else ""
    path = write_file("q.txt", preamble + csv_text)
    assert read_queries(Vocabulary(entities, relations), path).ids.tolist() == ids


def test_read_queries_accepts_in_memory_tables():
    assert (
        read_named_queries(QUERIES) == read_named_queries(pd.DataFrame(QUERIES).replace("?", None)) == QUERIES
    )
    numbers = pd.DataFrame({"head": [7, None], "relation": "r", "tail": [None, 7]})
    assert read_named_queries(numbers) == [["7", "r", "?"], ["?", "r", "7"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Paris,in\n\nTexsa,in\nPariss,in\n", r"q\.txt, line 3: .*Did you mean 'Texas'.*name: 1"),
        ("Paris,in\nParis,typo\n", "line 2: .*relation 'typo'.*'type'"),
        ("drug,effect\nParis,in\n", "line 1: .*--header"),
        ("t,r\nTexas,in\n", "line 1: .*--header"),
        ("Paris,Texas,in\n", "--columns"),
        ("twin,in\n", "2 entities have the label"),
        ("Paris,in\n?,in,?\n", "line 2: a query needs"),
        ("Paris,in\nParis\n", "line 2: a query needs"),
        ("Paris,in\n" * 3 + "Paris,in,Paris, Texas\n", "line 4: expected 3 fields"),
        ("Paris\nTexas,in\n", "line 1: a query needs"),
        ("Paris in ?\nTexas,in,?\n", "line 1: "),
        ("relation,a,b,c\nin,Paris,Texas,007\n", "too many columns"),
        ("person,relation,tail\nPariss,in,Texas\n", "line 2: .*'Paris'"),
        ("head,relation,place\nParis,in,Texs\nParis,in,Texas\n", "line 2: .*'Texas'"),
        ("relation,entity\nin,Pariss\n", "line 2: .*'Paris'"),
        ("head,relation\n", "nothing below"),
    ],
)
def test_read_queries_reports_invalid_row(write_file, content, message):
    with pytest.raises(OneshotError, match=message):
        read_named_queries(write_file("q.txt", content))


CANDIDATES = ["Paris, Texas", "007", "北京"]


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(CANDIDATES),
        '\ufeff"Paris, Texas"\r\nBond\r\n\r\n 北京 \r\n007\r\n',
        "Candidates\n" + "\n".join(CANDIDATES),
        "My list\n\nentity_id\n" + "\n".join(CANDIDATES),
        '"Paris, Texas", 007, 北京',
        "Paris, Texas;town\n007;agent\n北京;town\n",
        "kind\tname\ntown\tParis, Texas\nagent\t007\ntown\t北京\n",
        pd.Series(CANDIDATES).to_csv(),
        pd.Series(CANDIDATES, name="name").to_csv(index=False),
        pd.Series(CANDIDATES, name="id").to_csv(header=False),
        pd.DataFrame({"drug": CANDIDATES}).to_parquet(),
    ],
)
def test_read_candidates_gives_same_result_for_every_format(write_file, content):
    assert [ENTITIES[i] for i in read_candidates(VOCABULARY, write_file("c.txt", content)).ids] == CANDIDATES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("drug\n007\n", "line 1: .*--header"),
        ("007\nParis, Texs\n7\n", "line 2: .*Texs"),
        ("Paris, Texs\n", "Texs"),
        ("nobody\nnothing\n", "line 1: "),
        ("name\nnobody\n007\n", "line 2: "),
        ("name\nnobody\n", "line 2: "),
        ("name\n", "nothing below"),
        ("Paris,007\nTexas,北京\n", "Several columns have entities"),
    ],
)
def test_read_candidates_reports_invalid_row(write_file, content, message):
    with pytest.raises(OneshotError, match=message):
        read_candidates(VOCABULARY, write_file("c.txt", content))


def test_read_candidates_header_flag_skips_at_most_one_row(write_file):
    with pytest.raises(OneshotError, match=r"line 2: .*Texs"):
        read_candidates(VOCABULARY, write_file("c.txt", "drug\nTexs\n007\n"), ReadOptions(header=True))


def test_add_labels_finds_entities_after_sampled_rows(write_file):
    rows = [
        ["kind", "id", "name"],
        *(["x", f"n{i}", "y"] for i in range(1500)),
        *(["x", *row] for row in LABELS.items()),
    ]
    assert add_labels(VOCABULARY, write_file("l.tsv", rows))[0].labels == VOCABULARY.labels | LABELS


def test_read_candidates_header_flag_skips_unknown_header(write_file):
    assert read_candidates(
        VOCABULARY, write_file("c.txt", "drug\n007\n"), ReadOptions(header=True)
    ).ids.tolist() == [3]
    assert read_candidates(VOCABULARY, {"007"}).ids.tolist() == [3]


LABELS = {"Paris": "Paris, France", "7": "Seven"}


@pytest.mark.parametrize(
    "content",
    [
        "Paris\tParis, France\n7\tSeven\ngone\tGone\nTexas\n7\tSept\n",
        'entity,label\nParis,"Paris, France"\n7,Seven\n',
        "Paris, France;Paris\nSeven;7\n",
        "id\tkind\tname\nParis\ttown\tParis, France\n7\tnumber\tSeven\n",
        pd.DataFrame(LABELS.items()).to_csv(),
        pd.DataFrame(LABELS.items(), columns=["id", "title"]).to_parquet(),
        'id:ID,:LABEL,name\nParis,thing,"Paris, France"\n7,thing,Seven\n',
        '<7> <type> <x> .\n<Paris> <label> "Paris, France"@en .\n<7> <label> "Seven" .\n',
    ],
)
def test_add_labels_gives_same_result_for_every_format(write_file, content):
    assert add_labels(VOCABULARY, write_file("l.txt", content))[0].labels == VOCABULARY.labels | LABELS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\tb\n", "a label to no entity"),
        ("7,Seven\nNA,Na\nParis,Paris, France\n", "line 3: expected 2 fields"),
        ("7,Seven, 7\nNA,Na, x\nParis,Paris\n", "line 1: expected 2 fields"),
    ],
)
def test_add_labels_rejects_invalid_file(write_file, content, message):
    with pytest.raises(OneshotError, match=message):
        add_labels(VOCABULARY, write_file("l.txt", content))


@pytest.mark.parametrize("first_line", ["", "head,relation,tail\n", "New facts\n"])
def test_read_extra_triples_appends_new_entities(write_file, first_line):
    vocabulary, result = read_extra_triples(
        VOCABULARY, write_file("f.txt", first_line + "e2,r,Bond\nhead,type,e2\n")
    )
    assert vocabulary.entities == [*ENTITIES, "e2", "head"]
    assert result.ids.tolist() == [[13, 1, 3], [14, 2, 13]]
    assert result.notes[-1] == "The facts have 2 new entities: 'e2', 'head'."


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,r,b\na,tipe,b\n", "line 2: .*'type'"),
        ("a,r,b\na,r\n", "line 2: "),
        ("a,r,twin\n", "have the label"),
        ("a,r,?\n", "no entity"),
        ("a,b,r\n", "--columns"),
    ],
)
def test_read_extra_triples_reports_invalid_row(write_file, content, message):
    with pytest.raises(OneshotError, match=message):
        read_extra_triples(VOCABULARY, write_file("f.txt", content))
