"""Names survive the round trip from a saved result through the readers."""

import csv
import re
import tempfile
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from oneshot import OneshotWarning, save_table
from oneshot.data import load_dataset
from oneshot.inference.request import PredictionRequest, resolve_request
from oneshot.progress import Reporter
from oneshot.report.table_writer import DELIMITERS, TABLE_SUFFIXES
from tests.support.results import build_answer_table

# The only expected warning is that about the name "-", which may be generated.
pytestmark = pytest.mark.filterwarnings("error::oneshot.errors.OneshotWarning", "ignore:.*a missing value")

FORMAT_SUFFIXES = [suffix for suffix in TABLE_SUFFIXES if suffix != ".txt"]  # .txt is TSV too.
FRAGMENTS = [*"'''=+-@\",;|#\\ \t\x1b", "a", "5", "007", "1.0", "NA", "True", "北", "_x0041_", "<r>", "</r>"]
# The readers remove the whitespace around a name, so no graph has such names.
NAMES = st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=4).map("".join).map(str.strip).filter(bool)
CONFUSABLE_NAMES = ["@home", "'@home", "''@home", "=1+1", "'=1+1", "-5", "'-5", "'tis", "tis", "'", '"a\tb"']


def build_triples(names):
    """Returns a graph that can be split, in which each of `names` is an entity and a relation."""
    entities = [*names, "x", "y"]
    return [
        (entities[index], relation, entities[index - offset])
        for index in range(len(entities))
        for offset in (1, 2)
        for relation in names
    ]


def get_named_triples(graph, triples):
    entities = graph.vocabulary.entities
    return [
        (entities[head], graph.vocabulary.relations[relation], entities[tail])
        for head, relation, tail in triples
    ]


def load_named_triples(source):
    graph = load_dataset(source)
    return graph, {
        triple for ids in (graph.train, graph.valid, graph.test) for triple in get_named_triples(graph, ids)
    }


@pytest.mark.parametrize("suffix", FORMAT_SUFFIXES)
@settings(max_examples=4, phases=[Phase.explicit, Phase.generate])  # Shrinking would take minutes.
@given(names=st.lists(NAMES, min_size=5, max_size=8, unique=True))
@example(names=CONFUSABLE_NAMES)
@example(names=["<r>_x0041_</r>", "<r>\x1b&</r>", "<r>a", "007", "#a"])
def test_saved_result_gives_same_names_as_triples_queries_and_facts(suffix, names):
    triples = build_triples(names)
    table = build_answer_table(triples)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, f"answers{suffix}")
        save_table([table[:0], table[:3], table[3:]], path)
        graph, loaded_triples = load_named_triples(path)
        resolved = resolve_request(PredictionRequest(queries=path, facts=path), graph, Reporter())
        if suffix in DELIMITERS:
            with path.open(encoding="utf-8", newline="") as file:
                cells = {cell for row in csv.reader(file, delimiter=DELIMITERS[suffix]) for cell in row}
            assert all(re.fullmatch(r"[+-][0-9.]+", cell) for cell in cells if cell[0] in "=+-@")
    assert loaded_triples == set(triples)
    assert resolved.extended_graph.vocabulary.entities == graph.vocabulary.entities
    assert get_named_triples(graph, resolved.query_triples) == triples
    assert get_named_triples(graph, resolved.extra_triples) == triples


@pytest.mark.parametrize("suffix", FORMAT_SUFFIXES)
def test_saved_answers_give_same_names_as_candidates(tmp_path, suffix):
    graph = load_dataset(build_triples(CONFUSABLE_NAMES))
    answers = CONFUSABLE_NAMES[::2]
    path = tmp_path / f"answers{suffix}"
    save_table(build_answer_table([("x", "tis", answer) for answer in answers]), path)
    request = PredictionRequest(head="y", relation="tis", candidates=path)
    candidate_ids = resolve_request(request, graph, Reporter()).top_k.candidate_ids
    assert {graph.vocabulary.entities[index] for index in candidate_ids} == set(answers)


def test_csv_result_gives_same_names_if_every_row_contains_tab(tmp_path):
    triples = build_triples(["@a\tb", "c\td", "e\tf", "g\th", "i\tj"])
    save_table(build_answer_table(triples), tmp_path / "answers.csv")
    assert load_named_triples(tmp_path / "answers.csv")[1] == set(triples)


def test_edited_result_gives_same_names(tmp_path):
    triples = build_triples(CONFUSABLE_NAMES)
    path = tmp_path / "answers.csv"
    save_table(build_answer_table(triples), path)
    edited_table = pd.read_csv(path, dtype=str, keep_default_na=False).iloc[1:, ::-1].assign(notes="checked")
    edited_table.to_csv(path, sep=";", index=False, quoting=csv.QUOTE_ALL, encoding="utf-8-sig")
    assert load_named_triples(path)[1] == set(triples[1:])


@pytest.mark.parametrize("header", [False, True])
def test_other_files_keep_their_apostrophes(tmp_path, header):
    triples = build_triples(["'@home", "''=1", "'-5", "a", "b"])
    path = tmp_path / "triples.csv"
    pd.DataFrame(triples, columns=["head", "relation", "tail"]).to_csv(path, index=False, header=header)
    assert load_named_triples(path)[1] == set(triples)


def test_save_table_warns_if_readers_will_not_reverse_escape(tmp_path):
    table = pd.DataFrame({"tail": ["a", "-5", "@home"], "score": -1e-9})
    save_table(table[:2], tmp_path / "plain.csv")
    save_table(table, tmp_path / "exact.parquet")
    with pytest.warns(OneshotWarning, match="'@home'.*parquet") as caught_warnings:
        save_table([table, table], tmp_path / "escaped.csv")
    assert len(caught_warnings) == 1
