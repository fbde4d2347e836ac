import re

import pytest

from oneshot import OneshotError
from oneshot.explain.explanation import Explanation, PathWeightKind, ReasoningPath, Step
from oneshot.report.explanation_html import check_html_path, write_explanation_html


def test_report_escapes_names_and_is_self_contained(tmp_path):
    head = '<script src="x">'
    relation = '"><img>'
    tail = "Zürich & {{ 7 * 7 }}"
    explanation = Explanation(
        head,
        relation,
        tail,
        score=2,
        score_without_paths=1,
        known=False,
        paths=(ReasoningPath(1, (Step(head, relation, "c"), Step(tail, relation, "c", reversed=True))),),
        nearby=(Step(head, relation, head), Step("x", relation, "y")),
        labels={"c": "</title><iframe>"},
    )
    write_explanation_html([explanation], tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert not re.search("<script|<img|<iframe|http|nan", html)
    assert "Zürich &amp; {{ 7 * 7 }}" in html
    assert html.count("<circle") == 5
    check_html_path(tmp_path / "report.html")  # A report may be overwritten.


@pytest.mark.parametrize(
    ("weight_kind", "expected_text"),
    [
        (PathWeightKind.SCORE_DROP, "weight is the least that the score falls"),
        (PathWeightKind.GENERATION_PROBABILITY, "weight is the probability"),
    ],
)
def test_report_describes_weight_kind(tmp_path, weight_kind, expected_text):
    explanation = Explanation("a", "r", "b", 2, None, known=False, paths=(), weight_kind=weight_kind)
    write_explanation_html([explanation], tmp_path / "report.html")
    assert expected_text in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_explain_does_not_overwrite_unrelated_file(demo_run, tmp_path):
    query = {"head": "Ada Marwick", "relation": "citizen of"}
    with pytest.raises(OneshotError, match=r"\.html"):
        demo_run.explain(**query, html=tmp_path / "triples.tsv")
    (tmp_path / "index.html").write_text("<h1>Home</h1>")
    with pytest.raises(OneshotError, match="not an earlier result"):
        demo_run.explain(**query, html=tmp_path / "index.html")
