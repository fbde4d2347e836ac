"""The format of the result tables, which their writers and the readers share.

It consists of the column names, and of the escape of formulas in CSV and TSV files.
"""

import re
from collections.abc import Iterable

HEAD = "head"
RELATION = "relation"
TAIL = "tail"
LABEL_COLUMNS = {HEAD: "head_label", RELATION: "relation_label", TAIL: "tail_label"}

# Columns of `Run.predict`.
RANK = "rank"
SCORE = "score"
KNOWN = "known"
PROBABILITY = "probability"
PATH = "path"
REASON = "reason"
QUERY = "query"

# Columns of `Run.proposed`.
STATUS = "status"
PATH_COUNT = "paths"
ACCEPTED = "used"

# A spreadsheet evaluates a cell that starts with =, +, @ or -, so such a cell gets a leading apostrophe.
# A signed number is no formula. A cell that looks as if it were escaped already gets one more apostrophe,
# which makes the escape reversible.
FORMULA_START = re.compile(r"^(?='*[=+@-])(?![+-]?[0-9]+(?:\.[0-9]+)?\Z)")
ESCAPED_FORMULA = re.compile(r"^'('*[=+@-])")
"""Replacing a match with its group reverses the escape. The pattern is also valid for Arrow's RE2."""

_REQUIRED_COLUMN_SETS = (
    {HEAD, RELATION, TAIL, RANK, SCORE, KNOWN, PROBABILITY},
    {HEAD, RELATION, TAIL, STATUS, PATH_COUNT, ACCEPTED},
)


def is_result_header(column_names: Iterable[str]) -> bool:
    """Returns whether `column_names` include all columns that every table of answers or proposals has.

    The order does not matter and other columns may be present, so a result that was edited is recognized.
    """
    names = set(column_names)
    return any(required_names <= names for required_names in _REQUIRED_COLUMN_SETS)


def unescape_formula(cell: str) -> str:
    """Returns the name that is written as `cell` in a CSV or TSV result."""
    return ESCAPED_FORMULA.sub(r"\1", cell)
