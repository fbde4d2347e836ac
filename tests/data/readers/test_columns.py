"""Tests of how titles, values, `columns` and `where` determine the triples and labels of a table."""

import csv
import io
import random
import re
import shlex

import pandas as pd
import pytest

from oneshot.data import Vocabulary, load_dataset
from oneshot.data.readers.candidates import read_candidates
from oneshot.data.readers.extra_triples import read_extra_triples
from oneshot.data.readers.labels import add_labels
from oneshot.data.readers.options import ReadOptions
from oneshot.data.readers.queries import read_queries
from oneshot.data.readers.triples import PAIR_RELATION, read_triples
from oneshot.errors import OneshotError, OneshotWarning
from oneshot.inference.request import PredictionRequest, resolve_request
from oneshot.progress import Reporter

RELATIONS = ["cites", "extends", "refutes"]
IDS = [(head, (head + step) % 3, (head + step) % 16) for head in range(16) for step in (1, 2, 5)]
TRIPLES = [[f"paper {head}", RELATIONS[relation], f"paper {tail}"] for head, relation, tail in IDS]
BIPARTITE = [[f"author {head}", RELATIONS[relation], f"paper {tail}"] for head, relation, tail in IDS]
INTEGERS = [list(map(str, row)) for row in IDS]
PAIRS = [[head, PAIR_RELATION, tail] for head, _, tail in TRIPLES]
BIPARTITE_PAIRS = [[head, PAIR_RELATION, tail] for head, _, tail in BIPARTITE]
TYPED = [[f"gene:{head}", relation, f"drug:{tail}"] for head, relation, tail in INTEGERS]
VOCABULARY = Vocabulary([f"paper {index}" for index in range(16)], RELATIONS)
pytestmark = pytest.mark.filterwarnings("error::oneshot.errors.OneshotWarning")


def format_table(header, template, triples=TRIPLES, **values):
    """Formats a CSV line for each triple. Each list in `values` repeats over the rows."""
    lines = [header] if header else []
    for index, (head, relation, tail) in enumerate(triples):
        cells = {key: options[index % len(options)] for key, options in values.items()}
        lines.append(template.format(h=head, r=relation, t=tail, i=index, **cells))
    return "\n".join(lines) + "\n"


def read_rows(source, **options):
    table = read_triples(source, ReadOptions(**options)).table
    return [table.get_row(row) for row in range(len(table))]


def parse_suggested_flags(error):
    """Returns the keyword arguments for the flags that an error suggests, or None if it suggests none."""
    match = re.search(r"^Suggested flags: (.*)$", str(error), re.MULTILINE)
    if match is None:
        return None
    options = {}
    tokens = iter(shlex.split(match[1]))
    for flag in tokens:
        if flag == "--where":
            options.setdefault("where", []).append(next(tokens))
        else:
            options[flag.removeprefix("--")] = flag == "--header" or next(tokens)
    return options


UNAMBIGUOUS_TABLES = {
    "pairs": (format_table("", "{h},{t}"), PAIRS),
    "OpenKE": (format_table(str(len(IDS)), "{h} {t} {r}", INTEGERS), INTEGERS),
    "titled pairs": (format_table("to,from", "{t},{h}"), PAIRS),
    "titled weights": (format_table("source,target,weight", "{h},{t},{w}", w=[1, 7]), PAIRS),
    "missing weights": (format_table("source,target,strength", "{h},{t},{w}", w=[0.5, "NA", 0.7]), PAIRS),
    "Neo4j pairs": (format_table(":START_ID(Author),:END_ID(Paper)", "{h},{t}", BIPARTITE), BIPARTITE_PAIRS),
    "R write.table": (format_table('"from" "to" "type"', '"{i}7" "{h}" "{t}" "{r}"'), TRIPLES),
    "balanced parentheses": (
        format_table("", "(R)-{h},{r},{t} (draft)"),
        [[f"(R)-{head}", relation, f"{tail} (draft)"] for head, relation, tail in TRIPLES],
    ),
    "titled names with final dot": (
        format_table("head,relation,tail", "{h},{r},{t} Inc."),
        [[head, relation, f"{tail} Inc."] for head, relation, tail in TRIPLES],
    ),
    "rare weight": (
        format_table("source,target,weight", "{h},{t},{w}", PAIRS * 50, w=[1, 2, *[1] * 2398]),
        PAIRS * 50,
    ),
    "fractions": (format_table("source,target,value", "{h},{t},0.{i}"), PAIRS),
    "Neo4j": (
        format_table(":START_ID(Author),role,:END_ID(Paper),:TYPE,type", "{h},x,{t},{r},y", BIPARTITE),
        BIPARTITE,
    ),
    "PrimeKG": (
        format_table(
            "relation,display_relation,x_index,x_id,x_type,y_index,y_id,y_type",
            "{r},s,{h},1,a,{t},1,b",
            BIPARTITE,
        ),
        BIPARTITE,
    ),
    "directed": (format_table("Source,Target,Type,Id,Label,Weight", "{h},{t},Directed,{i},{r},1.0"), TRIPLES),
    "undirected": (
        format_table("Source,Target,Type,Id,Label,Weight", "{h},{t},Undirected,{i},,2"),
        PAIRS + [row[::-1] for row in PAIRS],
    ),
    "mixed directions": (
        format_table("Source,Target,Type,Label", "{h},{t},{d},{r}", d=["Undirected", "Directed"]),
        TRIPLES + [row[::-1] for row in TRIPLES[::2]],
    ),
    "only true rows": (
        format_table("head,relation,tail,label,negated", "{h},{r},{t},1,{n}", n=["False", ""]),
        TRIPLES,
    ),
    "result of predict": (
        format_table(
            "head,relation,tail,rank,score,known,probability", "{h},{r},{t},1,2.5,{k},0.5", k=[True, False]
        ),
        TRIPLES,
    ),
    "more relations than entities": (
        format_table("", "{h},tie {i},{t}"),
        [[head, f"tie {index}", tail] for index, (head, _, tail) in enumerate(TRIPLES)],
    ),
}


@pytest.mark.parametrize("case", UNAMBIGUOUS_TABLES)
def test_read_triples_needs_no_flag_for_unambiguous_table(write_file, case):
    content, expected_rows = UNAMBIGUOUS_TABLES[case]
    assert read_rows(write_file("f.csv", content)) == expected_rows


AMBIGUOUS_TABLES = {
    "qualifiers": (
        format_table("", "{h},{r},{t}{q}", q=["", "", "", "", ",in,1999", ",by,x,in,2001"]),
        TRIPLES,
    ),
    "signed label": (format_table("head,relation,tail,label", "{h},{r},{t},{v}", v=[1, -1]), TRIPLES[::2]),
    "untitled truth value": (format_table("", "{h},{r},{t},{v}", v=["true", "false"]), TRIPLES[::2]),
    "label between endpoints": (
        format_table("source,label,target", "{h},{v},{t}", v=["true", "false"]),
        PAIRS[::2],
    ),
    "labeled pairs": (format_table("source,target,label", "{h},{t},{v}", v=[1, 0]), PAIRS[::2]),
    "negated": (
        format_table("subject,predicate,object,negated", "{h},{r},{t},{v}", v=["", "True", "False", "True"]),
        TRIPLES[::2],
    ),
    "split": (format_table("head,relation,tail,part", "{h},{r},{t},{v}", v=["train", "test"]), TRIPLES[::2]),
    "missing truth values": (
        format_table("head,relation,tail,label", "{h},{r},{t},{v}", v=[1, 0, "NA"]),
        TRIPLES[::3],
    ),
    "uncommon split": (
        format_table("head,relation,tail,set", "{h},{r},{t},{v}", v=["train", "holdout"]),
        TRIPLES[::2],
    ),
}


@pytest.mark.parametrize("case", AMBIGUOUS_TABLES)
def test_read_triples_suggests_flags_that_give_expected_triples(write_file, case):
    content, expected_rows = AMBIGUOUS_TABLES[case]
    path = write_file("f.csv", content)
    with pytest.raises(OneshotError, match=r"\n  column 2.*: '") as error_info:
        read_rows(path)
    assert read_rows(path, **parse_suggested_flags(error_info.value)) == expected_rows


TABLES_THAT_NEED_FLAGS = {
    "relation last": (format_table("", "{h},{t},{r}"), TRIPLES, {"columns": "head,tail,relation"}),
    "relation last, bipartite": (
        format_table("", "{h},{t},{r}", BIPARTITE),
        BIPARTITE,
        {"columns": "head,tail,relation"},
    ),
    "relation first": (
        format_table("", "{r},{h},{t}", BIPARTITE),
        BIPARTITE,
        {"columns": "relation,head,tail"},
    ),
    "integers": (format_table("", "{h} {t} {r}", INTEGERS), INTEGERS, {"columns": "head,tail,relation"}),
    "scores": (format_table("", "{h},{t},7{i}"), PAIRS, {"columns": "head,tail,_"}),
    "wrong titles": (
        format_table("head,relation,tail", "{h},{t},{r}"),
        TRIPLES,
        {"columns": "head,tail,relation"},
    ),
    "weights": (format_table("", "{h},{t},0.{i}"), PAIRS, {"columns": "head,tail,_"}),
    "weights, bipartite": (
        format_table("", "{h},{t},0.{i}", BIPARTITE),
        BIPARTITE_PAIRS,
        {"columns": "head,tail,_"},
    ),
    "uncommon titles and weights": (
        format_table("first,second,strength", "{h},{t},0.{i}"),
        PAIRS,
        {"columns": "head=first,tail=second"},
    ),
    "dates": (format_table("", "{h},{r},{t},2014-01-{i}"), TRIPLES, {"columns": "head,relation,tail,_"}),
    "predicate and relation": (
        format_table("subject,relation,object,predicate", "{h},old,{t},{r}"),
        TRIPLES,
        {"columns": "head=subject,relation=predicate,tail=object"},
    ),
    "header, order and truth value": (
        format_table("a,b,c,truth", "{h},{t},{r},{v}", v=[1, 0]),
        TRIPLES[::2],
        {"columns": "head=a,relation=c,tail=b", "where": "truth=1"},
    ),
    "typed ids": (
        format_table(
            "source_id,source_type,relation,target_id,target_type", "{h},gene,{r},{t},drug", INTEGERS
        ),
        TYPED,
        {"columns": "head=1,relation=3,tail=4,head_type=source_type,tail_type=target_type"},
    ),
    "ids typed by label": (
        format_table("start_id,start_label,type,end_id,end_label", "{h},gene,{r},{t},drug", INTEGERS),
        TYPED,
        {"columns": "head=1,relation=3,tail=4,head_type=2,tail_type=5"},
    ),
    "NetworkX": (format_table("", "{h},{t},{{}}"), PAIRS, {"columns": "head,tail,_"}),
    "Neo4j id groups": (
        format_table(":START_ID(gene),:END_ID(drug),:TYPE", "{h},{t},{r}", INTEGERS),
        TYPED,
        {"columns": "head=1,relation=3,tail=2,head_type=1,tail_type=2"},
    ),
    "names in several languages": (
        format_table("subject,subjectLabel,predicate,object", "{h},name {i},{r},{t}"),
        TRIPLES,
        {"where": "subjectLabel=*"},
    ),
    "relation ids 0 and 1": (
        format_table("head,kind,tail", "{h},{k},{t}", k=[0, 1]),
        [[head, str(index % 2), tail] for index, (head, _, tail) in enumerate(TRIPLES)],
        {"columns": "head,relation,tail"},
    ),
    "unknown relation title": (
        format_table("head,how,tail", "{h},{r},{t}"),
        TRIPLES,
        {"columns": "head,relation,tail"},
    ),
    "provenance of pairs": (
        format_table("subject,object,source", "{h},{t},{v}", v=["web", "book"]),
        PAIRS,
        {"columns": "head,tail,_"},
    ),
}


@pytest.mark.parametrize("case", TABLES_THAT_NEED_FLAGS)
def test_read_triples_stops_until_user_passes_flags(write_file, case):
    content, expected_rows, options = TABLES_THAT_NEED_FLAGS[case]
    path = write_file("f.csv", content)
    with pytest.raises(OneshotError, match=r"(?s)--.*\n  column 2.*: '") as error_info:
        read_rows(path)
    assert parse_suggested_flags(error_info.value) is None
    assert read_rows(path, **options) == expected_rows


UNDECIDABLE_TABLES = {
    "parentheses": (format_table("", "({h}, {r}, {t})"), "brackets"),
    "trailing dot": (format_table("", "{h}\t{r}\t{t} ."), "final punctuation"),
    "attached dot": (format_table("", "{h}\t{r}\t{t}."), "final punctuation"),
    "integer weights": (format_table("", "{h},{t},{w}", w=[1, 2, 7]), "values of an entity column"),
    "untitled types": (format_table("", "{h},gene,{r},{t},drug", INTEGERS), "more than 3 fields"),
    "unquoted comma": (format_table("", "{h},{r},{t}") + "paper 1,cites,Paris, Texas\n", "line 49"),
    "uncommon titles": (format_table("source,target,kind,note", "{h},{t},{r},x"), "may be 'kind'"),
    "provenance": (format_table("from,type,to,source", "{h},{r},{t},web"), "'source' or 'from'"),
    "unknown polarity": (
        format_table("head,relation,tail,retracted", "{h},{r},{t},{v}", v=[0, 1]),
        "--where",
    ),
    "direction": (
        format_table("head,relation,tail,direction", "{h},{r},{t},{v}", v=["in", "out"]),
        "--where",
    ),
    "negating qualifier": (format_table("s,p,o,qualifier", "{h},{r},{t},{v}", v=["", "NOT"]), "--where"),
    "not directed": (format_table("source,target,directed", "{h},{t},false"), "--where"),
    "untitled labeled pairs": (format_table("", "{h},{t},{v}", v=[True, False]), "an entity column"),
    "label in tail column": (
        format_table("drug,disease,label", "{h},{t},{v}", BIPARTITE, v=[1, 0]),
        "may be a header",
    ),
    "numeric attributes": (format_table("", "{h},{r},0.{i}"), "only numbers"),
    "several tails": (format_table("", "{h},{r},{t}{more}", more=["", "", ",paper 3"]), "more than 3 fields"),
    "edge ids": (format_table("edge_id,source,target", "e{i},{h},{t}"), "different value in every row"),
    "Prolog": (format_table("", "{r}({h}, {t})."), "brackets"),
    "short Prolog": (format_table("", "{r}({h}, {t}).", TRIPLES[:6]), "may be a header"),
    "only false rows": (format_table("head,relation,tail,label", "{h},{r},{t},0"), "--where"),
}


@pytest.mark.parametrize("case", UNDECIDABLE_TABLES)
def test_read_triples_suggests_no_flags_if_values_do_not_decide(write_file, case):
    content, message = UNDECIDABLE_TABLES[case]
    with pytest.raises(OneshotError, match=message) as error_info:
        read_rows(write_file("f.csv", content))
    assert parse_suggested_flags(error_info.value) is None


@pytest.mark.parametrize("seed", range(4))
def test_permuted_table_loads_to_same_graph_or_stops(write_file, seed):
    """Permutes the columns, headers and delimiters of a graph. Suggested flags must give the graph too."""
    rng = random.Random(seed)
    title_sets = [
        ("head", "relation", "tail"),
        ("Subject", "Predicate", "Object"),
        ("source_id", "type", "target_id"),
    ]
    title_sets += [(":START_ID", ":TYPE", ":END_ID"), ("citing", "manner", "cited"), None, None]
    outcomes = []
    for _ in range(50):
        triples = rng.sample(rng.choice([TRIPLES, BIPARTITE, INTEGERS]), len(IDS))
        titles = rng.choice(title_sets)
        columns = list(zip(titles or "   ", zip(*triples, strict=True), strict=True))
        extra_columns = [
            ("weight", [f"{rng.random():.3f}" for _ in triples]),
            ("note", rng.choices("uvw", k=len(IDS))),
        ]
        columns += rng.sample(extra_columns, rng.choice([0, 0, 1, 2]))
        order = rng.sample(range(len(columns)), len(columns))
        if (titles is None or titles[0] == "citing") and order.index(0) > order.index(2):
            order = [
                {0: 2, 2: 0}.get(index, index) for index in order
            ]  # No value shows which end is the head.
        rows = list(
            zip(*([title, *cells] for title, cells in (columns[index] for index in order)), strict=True)
        )
        text = io.StringIO()
        csv.writer(text, delimiter=rng.choice("\t,;|")).writerows(rows if titles else rows[1:])
        path = write_file("f.txt", rng.choice(["", "Exported graph\n"]) + text.getvalue())
        try:
            actual_rows = read_rows(path)
            outcomes.append("loaded")
        except OneshotError as error:
            options = parse_suggested_flags(error)
            outcomes.append("stopped" if options is None else "suggested")
            actual_rows = triples if options is None else read_rows(path, **options)
        assert actual_rows == triples, text.getvalue()[:200]
    assert outcomes.count("loaded") >= 15
    assert "stopped" in outcomes


def test_where_applies_to_files_that_have_its_column(write_file, get_named_triples):
    write_file("graph/train.tsv", TRIPLES[:40])
    write_file(
        "graph/test.tsv", [[*row, label] for row, label in zip(TRIPLES[40:], ["1", "-1"] * 4, strict=True)]
    )
    with pytest.raises(OneshotError) as error_info:
        load_dataset("graph", columns="head,relation,tail,_")
    graph = load_dataset("graph", **parse_suggested_flags(error_info.value))
    assert get_named_triples(graph, "test") == TRIPLES[40::2]
    assert "Skipped 4 rows of graph/test.tsv by --where on the column '4'." in graph.notes
    assert get_named_triples(load_dataset("graph", where="4=*"), "test") == TRIPLES[40:]


def test_where_combines_values_and_columns(write_file):
    path = write_file(
        "f.csv", format_table("head,relation,tail,negated", "{h},{r},{t},{v}", v=["False", "True"])
    )
    rows = read_rows(path, where=["relation=cites", "relation = extends", "negated!=True"])
    assert rows == [row for row in TRIPLES[::2] if row[1] != "refutes"]
    with pytest.raises(OneshotError, match="'negated' has the values"):
        read_rows(path, where="negated!=true")


def test_where_with_any_value_keeps_ids_of_several_types_together(write_file):
    path = write_file("f.csv", TABLES_THAT_NEED_FLAGS["typed ids"][0])
    assert read_rows(path, where=["source_type=*", "target_type=*"]) == INTEGERS


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "lable=1"}, "the column 'lable', which no table"),
        ({"where": "relation=praises"}, "No row satisfies"),
        ({"where": "label"}, "COLUMN=VALUE"),
        ({"columns": "head=head,tail=tial"}, "tail=tial, but there is no such column"),
        ({"columns": "head,relaton,tail"}, "role 'relaton'"),
        ({"columns": "head=head,head=tail"}, "repeated role 'head'"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(OneshotError, match=message):
        load_dataset(pd.DataFrame(TRIPLES, columns=["head", "relation", "tail"]), **options)


def test_columns_by_title_apply_to_files_with_other_orders(write_file, get_named_triples):
    train = write_file("a.csv", format_table("how,b,note,a", "{r},{t},x,{h}", TRIPLES[:40]))
    valid = write_file("b.csv", format_table("a,b,how", "{h},{t},{r}", TRIPLES[40:44]))
    graph = load_dataset(train, valid=valid, test=TRIPLES[44:], columns="head=a,relation=how,tail=b")
    assert get_named_triples(graph) == TRIPLES


def test_columns_that_values_contradict_are_read_with_warning(write_file):
    with pytest.warns(OneshotWarning, match="relation column has the values of an entity column"):
        rows = read_rows(write_file("f.csv", format_table("", "{h},{t},{r}")), columns="head,relation,tail")
    assert rows == [[head, tail, relation] for head, relation, tail in TRIPLES]


def test_held_out_pairs_are_rejected_if_training_file_has_relations():
    with pytest.raises(OneshotError, match="no relation column"):
        load_dataset(TRIPLES[:40], test=[row[::2] for row in TRIPLES[40:]])


def test_node_rows_are_skipped_and_counted(write_file):
    node_rows = "_id,_labels,_start,_end,_type\n1,:Paper,,,\n2,:Paper,,,"
    path = write_file("f.csv", format_table(node_rows, ",,{h},{t},{r}")).name
    assert read_rows(path) == TRIPLES
    assert read_triples(path).notes[0] == "Skipped 2 rows of f.csv with no head, relation or tail."


def test_undirected_edge_stays_in_one_split_with_its_reverse(write_file, get_named_triples):
    graph = load_dataset(write_file("f.csv", UNAMBIGUOUS_TABLES["undirected"][0]))
    for split in ("train", "valid", "test"):
        rows = get_named_triples(graph, split)
        assert sorted(rows) == sorted(row[::-1] for row in rows)


@pytest.mark.parametrize("name", ["NULL", "\\N"])
def test_frequent_null_word_is_a_name_with_warning(name):
    rows = [
        [head, relation, tail if index % 3 else name] for index, (head, relation, tail) in enumerate(TRIPLES)
    ]
    with pytest.warns(OneshotWarning, match=re.escape(f"'{name}' is the tail of 16 triples")):
        assert read_rows(rows) == rows
    assert read_rows(rows, where=f"3!={name}") == [row for row in rows if name not in row]


@pytest.mark.parametrize("line_break", ["\r", "\n"])
def test_name_with_line_break_is_rejected(line_break):
    with pytest.raises(OneshotError, match=r"row 48: the tail .* line break"):
        read_rows(pd.DataFrame([*TRIPLES, ["paper 1", "cites", f"a{line_break}b"]]))


NUMBERED = Vocabulary([str(index) for index in range(16)], ["0", "1", "2"])
LABELS = {str(index * 7 % 16): f"Title {index}" for index in range(16)}
LABEL_ROWS = [[name, "", label] for name, label in LABELS.items()]


@pytest.mark.parametrize(
    "content",
    [
        format_table("", "{t}\t{h}\t1922-01-{i}\t2001-##-##", LABEL_ROWS),
        format_table("", "{h}\tpaper\t{t}", LABEL_ROWS),
        format_table("", "{i},{h},{t}", LABEL_ROWS),
        format_table("id,type_name,name,parent", "{h},paper,{t},{i}", LABEL_ROWS),
        format_table("", "{h}\t{t}\talias {i}", [*LABEL_ROWS, LABEL_ROWS[0]]),
        format_table("paperId:ID,symbol,:LABEL", "{h},{t},Paper", LABEL_ROWS),
        format_table("_id,_labels,name,_start,_end,_type", "{h},:Paper,{t},,,", LABEL_ROWS) + ",,,1,2,0\n",
        format_table("row,id,title", "{i},{h},{t}", LABEL_ROWS),
        "subject,subjectLabel,predicate,object,objectLabel\n"
        + "".join(f"{name},{label},1,0,Title 0\n" for name, label in list(LABELS.items())[1:]),
    ],
)
def test_add_labels_takes_labels_from_column_of_their_ids(write_file, content):
    assert add_labels(NUMBERED, write_file("l.csv", content))[0].labels == LABELS


def test_add_labels_stops_if_two_columns_have_ids(write_file):
    path = write_file("l.csv", format_table("node_index,node_id,node_name", "{i},{h},{t}", LABEL_ROWS)).name
    with pytest.raises(OneshotError, match=r"(?s)entity=COLUMN.*column 2 'node_id': '0', '7', '14'"):
        add_labels(NUMBERED, path)
    vocabulary, notes = add_labels(NUMBERED, path, ReadOptions(columns="entity=node_id"))
    assert vocabulary.labels == LABELS
    assert notes == [
        "Read 16 labels from l.csv (columns entity=node_id, label=node_name), such as '0', 'Title 0'. "
        "Other columns: 'node_index'."
    ]


@pytest.mark.parametrize("header", ["index,paperId,title", "id,paper_id,title"])
def test_add_labels_does_not_prefer_generic_id_title(write_file, header):
    with pytest.raises(OneshotError, match="Several columns have ids"):
        add_labels(NUMBERED, write_file("l.csv", format_table(header, "{i},{h},{t}", LABEL_ROWS)))


def test_relations_take_labels(write_file):
    vocabulary, _ = add_labels(VOCABULARY, {"cites": "refers to", "paper 1": "First"})
    assert (vocabulary.labels, vocabulary.relation_labels) == ({"paper 1": "First"}, {"cites": "refers to"})
    assert read_queries(vocabulary, [("First", "refers to")]).ids.tolist() == [[1, 0, -1]]
    vocabulary, _ = add_labels(NUMBERED, write_file("relation_ids.del", [["0", "cites"], ["1", "extends"]]))
    assert (vocabulary.labels, vocabulary.relation_labels) == ({}, {"0": "cites", "1": "extends"})


def test_queries_and_candidates_are_reported_with_columns_and_example(write_file):
    path = write_file("q.csv", "tail,head,keep\npaper 1,paper 2,no\npaper 3,paper 4,yes\n").name
    queries = read_queries(VOCABULARY, path, "cites", ReadOptions(where="keep=yes"))
    assert queries.ids.tolist() == [[4, 0, 3]]
    assert queries.notes[-1] == (
        "Read 1 query from q.csv (columns head=head, tail=tail), such as 'paper 4', 'cites', 'paper 3'."
    )
    candidates = read_candidates(VOCABULARY, path, ReadOptions(columns="entity=head"))
    assert candidates.ids.tolist() == [2, 4]
    assert candidates.notes[-1].startswith(
        "Read 2 candidates from q.csv (columns entity=head), such as 'paper 2'."
    )


def test_request_applies_where_and_encoding_to_its_files(write_file):
    graph = load_dataset(TRIPLES)
    content = "head,relation,tail,label\nZoë,cites,paper 1,1\nZoë,cites,paper 2,0\n"
    arguments = {"head": "Zoë", "relation": "cites", "facts": write_file("f.csv", content.encode("cp1252"))}
    request = PredictionRequest(**arguments, encoding="cp1252", where="label=1")
    resolved = resolve_request(request, graph, Reporter())
    vocabulary = graph.vocabulary
    assert resolved.extra_triples.tolist() == [
        [16, vocabulary.relation_id("cites"), vocabulary.entity_id("paper 1")]
    ]
    with pytest.raises(OneshotError, match="the column 'label', which no table"):
        resolve_request(PredictionRequest(queries=TRIPLES, where="label=1"), graph, Reporter())


def test_extra_triples_are_reported_with_columns_in_order_of_example(write_file):
    path = write_file("f.csv", "tail,head,relation\npaper 1,paper 2,cites\n").name
    assert read_extra_triples(VOCABULARY, path)[1].notes == [
        "Read 1 triple from f.csv (columns head=head, relation=relation, tail=tail), "
        "such as 'paper 2', 'cites', 'paper 1'."
    ]


def test_extra_triples_warn_only_about_names_that_resemble_known_ones():
    with pytest.warns(OneshotWarning, match="no entity 'papre 12', so it is added. Did you mean 'paper 12'"):
        read_extra_triples(VOCABULARY, [("papre 12", "cites", "paper 1")])
    vocabulary, _ = read_extra_triples(VOCABULARY, [("paper 1", "cites", "Acme Inc.")])
    assert vocabulary.entities[-1] == "Acme Inc."


def test_extra_triples_with_false_rows_are_rejected():
    facts = pd.DataFrame(TRIPLES[:2], columns=["head", "relation", "tail"]).assign(negated=[True, False])
    with pytest.raises(OneshotError) as error_info:
        read_extra_triples(VOCABULARY, facts)
    options = ReadOptions(**parse_suggested_flags(error_info.value))
    assert read_extra_triples(VOCABULARY, facts, options)[1].ids.tolist() == [list(IDS[1])]


def test_columns_option_warns_about_fields_that_it_does_not_list(tmp_path):
    path = tmp_path / "triples.csv"
    path.write_text(format_table(None, "{h},{r},{t}") + "paper 1,cites,Paris, Texas\n")
    with pytest.warns(OneshotWarning, match="additional fields"):
        rows = read_rows(path, columns="head,relation,tail")
    assert rows == [*TRIPLES, ["paper 1", "cites", "Paris"]]


def test_untitled_weights_between_endpoints_stop(tmp_path):
    path = tmp_path / "triples.csv"
    path.write_text(format_table(None, "{h},0.{i},{t}"))
    with pytest.raises(OneshotError, match="only fractions or dates"):
        read_rows(path)
