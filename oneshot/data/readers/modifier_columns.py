"""Detecting the columns that change what a row means: truth values, splits, directions and id types."""

import re
import shlex

import numpy as np

from oneshot.data.readers.column_roles import TYPE_ROLES, get_title_stem, normalize_title
from oneshot.data.readers.options import ReadOptions
from oneshot.data.readers.row_filter import ANY_VALUE
from oneshot.data.readers.source_table import SourceTable
from oneshot.formatting import format_names
from oneshot.result_format import is_result_header

DIRECTION_PATTERN = "directed|undirected|mutual"
NEO4J_ID_GROUP = re.compile(r"_ID\((.+)\)")
_TRUE_PATTERN = r"\+?1(\.0+)?|true|t|yes|y|pos|positive"
_FALSE_PATTERN = r"(0|-1)(\.0+)?|false|f|no|not|n|neg|negative"
_WEIGHT_PATTERN = r"[\d.]*[1-9][\d.]*"
_SPLIT_PATTERN = "train|training|valid|validation|val|dev|test|testing"
_MAX_SPLITS = 4
_RESULT_TITLES = ("known", "used", "rank", "query", "paths")
_OPPOSITE_VALUES = ({"true", "false"}, {"yes", "no"}, {"+", "-"}, {"forward", "reverse"})
_MODIFIER_TITLE = re.compile(r"(is)?(negat\w+|split|direction|directed|reversed?|inverse|inverted)")
_POSITIVE_TITLE = re.compile(r"|(is)?(label|truth|truthvalue|true|valid|correct|positive|exists|holds|y)")
_TYPE_TITLE = re.compile(r"(.+?)(type|category|kind|class|namespace|prefix|table|group|labels?)")
_NEGATIVE_TITLE = re.compile(r"(is)?(negated|negation|negative|false)")


def is_modifier_column(data: SourceTable, column: int) -> bool:
    """Returns whether a column has the title or the values of a truth value, a split or a direction."""
    patterns = (f"{_TRUE_PATTERN}|{_FALSE_PATTERN}", _SPLIT_PATTERN, DIRECTION_PATTERN)
    if _MODIFIER_TITLE.fullmatch(normalize_title(data.get_title(column))):
        return True
    values = {value.lower() for value in data.sample_values(column)}
    is_split = "train" in values and ("test" in values or len(values) <= _MAX_SPLITS)
    has_only_marks = any(data.matches_pattern(column, pattern) for pattern in patterns)
    return is_split or has_only_marks or any(pair <= values for pair in _OPPOSITE_VALUES)


def check_unused_columns(data: SourceTable, role_columns: dict[str, int], options: ReadOptions) -> list[int]:
    """Stops at a modifier or an id type that `--where` does not settle. Returns the direction columns."""
    conditions = options.parse_where()
    included = {column: conditions[title][0] for column, title in data.filter_columns.items()}
    result_titles = _RESULT_TITLES if is_result_header(data.titles) else ()
    unused_columns = [column for column in data.list_data_columns(0) if column not in role_columns.values()]
    for column in unused_columns:
        is_settled = included.get(column) or data.get_title(column) in result_titles
        if not is_settled and is_modifier_column(data, column):
            _check_modifier_column(data, column)
    type_columns = [] if role_columns.keys() & TYPE_ROLES else _find_conflicting_types(data, role_columns)
    if any(ANY_VALUE not in included.get(column, ()) for column in type_columns):
        raise data.build_error(
            "An id occurs with several types. Pass --columns head=COLUMN,relation=COLUMN,tail=COLUMN,"
            "head_type=COLUMN,tail_type=COLUMN to name each entity TYPE:ID, or --where COLUMN=* for each "
            "type column if an id is one entity."
        )
    is_direction = re.compile(DIRECTION_PATTERN, re.IGNORECASE).fullmatch
    return [column for column in unused_columns if data.estimate_fraction(column, is_direction) == 1]


def _check_modifier_column(data: SourceTable, column: int) -> None:
    """Stops unless a column has only directions or weights, or marks all rows alike and none as false."""
    values = data.table.decode_strings(np.flatnonzero(np.bincount(data.table.codes[:, column])))

    def filter_values(pattern: str) -> list[str]:
        return [value for value in values if re.fullmatch(pattern, value, re.IGNORECASE)]

    title = normalize_title(data.get_title(column))
    false_values = filter_values(_FALSE_PATTERN)
    if _NEGATIVE_TITLE.fullmatch(title):
        kept_values = filter_values(f"|{_FALSE_PATTERN}")
    elif false_values and _POSITIVE_TITLE.fullmatch(title):
        kept_values = filter_values(f"|{_TRUE_PATTERN}")
    elif filter_values(f"|{DIRECTION_PATTERN}") == values or (len(values) == 1 and not false_values):
        return
    elif filter_values(_WEIGHT_PATTERN) == values and not _MODIFIER_TITLE.fullmatch(title):
        return  # The sample had only the weight 1.
    else:
        kept_values = filter_values("train|training")
    if kept_values != values:
        name = data.format_column(column)
        raise data.build_error(
            f"The column {name!r} has the values {format_names(values)}, so rows may be false, held out or "
            "reversed. Select rows with --where COLUMN=VALUE, where the value * keeps all.",
            " ".join(shlex.join(["--where", f"{name}={value}"]) for value in kept_values),
        )


def _find_conflicting_types(data: SourceTable, role_columns: dict[str, int]) -> list[int]:
    """Returns the type columns of the endpoints if an id occurs with two types, and else none."""
    codes = data.table.codes
    type_columns: dict[str, int] = {}
    for column, title in enumerate(data.titles[: codes.shape[1]]):
        match = _TYPE_TITLE.fullmatch(normalize_title(title))
        if match and column not in role_columns.values():
            type_columns.setdefault(get_title_stem(match[1]), column)
    result = []
    typed_ids = []
    for role in ("head", "tail"):
        title = data.get_title(role_columns[role])
        group = NEO4J_ID_GROUP.search(title)
        type_column = role_columns[role] if group else type_columns.get(get_title_stem(title))
        if type_column is not None:
            result.append(type_column)
            types = np.full(len(codes), hash(group[1])) if group else codes[:, type_column]
            typed_ids.append(np.stack([codes[:, role_columns[role]], types])[:, types != 0])
    ids, types = np.hstack([np.zeros((2, 0), np.int64), *typed_ids])
    type_of_id = np.zeros(len(data.table.dictionary), np.int64)
    type_of_id[ids] = types
    return result if ((type_of_id[ids] != types) & (ids > 0)).any() else []
