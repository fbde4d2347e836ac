"""The documentation agrees with the code."""

import re
from pathlib import Path

import pytest

from oneshot.engine.settings import SETTING_SPECS
from tests.support.settings_docs import SETTINGS_PAGE, update_tables

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LINKED_PAGES = [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]


def find_python_examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(find_python_examples, PAGES)), ids=lambda page: page.name)
def test_docs_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(find_python_examples(page)), {})


def test_settings_page_matches_field_metadata():
    page = SETTINGS_PAGE.read_text(encoding="utf-8")
    assert page == update_tables(page), "Run `python -m tests.support.settings_docs`."
    assert [name for name in SETTING_SPECS if f"\n| `{name}` " not in page] == []


def read_without_code_blocks(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def find_anchors(page):
    """Returns the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", read_without_code_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-") for heading in headings}


def find_broken_links(page):
    """Returns the relative links of `page` whose file or anchor does not exist."""
    broken_links = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", read_without_code_blocks(page)):
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in find_anchors(target)):
            broken_links.append(link)
    return broken_links


@pytest.mark.parametrize("page", LINKED_PAGES, ids=lambda page: page.name)
def test_docs_relative_links_resolve(page):
    assert find_broken_links(page) == []


def test_find_broken_links_reports_missing_file_and_anchor(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`, c\n[1](#a-b-c) [2](page.md#d) [3](missing.md) [4](https://example.org)")
    assert find_broken_links(page) == ["page.md#d", "missing.md"]
