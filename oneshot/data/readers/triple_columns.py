"""Choosing the head, relation and tail columns of a table of triples, and checking them by their values."""

import re
import warnings

import numpy as np

from oneshot.data.readers.column_roles import ROLES, TYPE_ROLES, match_titles, normalize_title
from oneshot.data.readers.modifier_columns import DIRECTION_PATTERN, is_modifier_column
from oneshot.data.readers.name_lookup import NameLookup
from oneshot.data.readers.options import ReadOptions
from oneshot.data.readers.source_table import COLUMNS_USAGE, INTEGER_PATTERN, NUMBER_PATTERN, SourceTable
from oneshot.errors import OneshotWarning

_NUMERIC_TITLE = re.compile(r"id|\w*(weight|score|confidence|probability|count|distance|time|timestamp)")
_OPENKE_ORDER = ("head", "tail", "relation")
_MAJORITY = 0.5
# Two columns with this Jaccard similarity hold the same entities. Integers and titles need the strong one.
_MIN_SIMILARITY = 0.1
_MIN_STRONG_SIMILARITY = 0.5
_MIN_SIMILARITY_RATIO = 1.5  # Another pair of columns must be this much more similar than head and tail.
_MIN_NAME_COUNT = 10  # A property of this many distinct names is no coincidence.
_MIN_REGULAR_FRACTION = 0.7  # An unquoted delimiter changes at least one of the three cells of a triple.
_MIN_PUNCTUATED_FRACTION = 0.9
_UNCLOSED_BRACKET = r"[^(\[{]*[(\[{][^()\]}]*(\([^()]*\)[^()\]}]*)*"


def choose_triple_columns(
    data: SourceTable, options: ReadOptions, lookup: NameLookup | None, train_columns: dict[str, int]
) -> dict[str, int]:
    """Returns the column index of each role: by `--columns`, or else by title, or else by position.

    Raises:
        OneshotError: The choice is ambiguous, or the values contradict it.
    """
    has_own_layout = train_columns and not data.titles and data.width <= max(train_columns.values())
    chosen = {} if has_own_layout else data.resolve_columns_option(options.columns, ROLES + TYPE_ROLES)
    if chosen:
        _check_columns_option(data, chosen, str(options.columns), lookup)
        return chosen
    titled = _choose_by_titles(data)
    chosen = titled or _choose_by_position(data, lookup, train_columns)
    if "relation" in train_columns and "relation" not in chosen:
        raise data.build_error("It has no relation column, but the training file has one.")
    if options.header is None and data.table.column_names and not titled:  # pandas assumes a header.
        column = chosen.get("relation", chosen["head"])
        if data.get_title(column) in data.sample_values(column):
            raise data.build_error("The titles are a triple. Read it with header=None, or pass header=True.")
    reason = _find_contradiction(data, chosen, lookup, is_explicit=bool(titled))
    if reason:
        raise data.build_error(f"{reason} {COLUMNS_USAGE}")
    width = data.width if titled else max(chosen.values()) + 1
    # --columns applies to the training file too, so it is suggested only for the same layout.
    _check_extra_fields(data, chosen, width, may_suggest=train_columns in ({}, chosen))
    return chosen


def _check_columns_option(
    data: SourceTable, chosen: dict[str, int], columns: str, lookup: NameLookup | None
) -> None:
    """Requires both endpoints in `--columns`, and warns if the values contradict it."""
    if not {"head", "tail"} <= chosen.keys():
        raise data.build_error(f"--columns {columns!r} must list the head and the tail.")
    reason = _find_contradiction(data, chosen, lookup, is_explicit=True)
    if data.table.codes[:, max(data.width, len(columns.split(","))) :].any():
        reason = "Some rows have additional fields, so a name may contain an unquoted delimiter."
    if reason:
        message = f"{data.table.source_name}: {reason} It was read as --columns specifies."
        warnings.warn(message, OneshotWarning, stacklevel=2)


def _choose_by_titles(data: SourceTable) -> dict[str, int]:
    """Returns the column of each role that a title names, or no column unless both endpoints have a title."""
    titles = list(data.titles)
    for column, word in enumerate(map(normalize_title, titles)):
        is_direction = word == "type" and data.matches_pattern(column, DIRECTION_PATTERN)
        if is_direction or (word == "label" and is_modifier_column(data, column)):
            titles[column] = ""
    chosen = {}
    for role, (column, *others) in match_titles(titles).items():
        if others:
            raise data.build_error(
                f"Either {titles[column]!r} or {titles[others[0]]!r} could be the {role}. {COLUMNS_USAGE}"
            )
        chosen[role] = column
    if not {"head", "tail"} <= chosen.keys():
        return {}
    for column in data.list_data_columns(0):
        if "relation" not in chosen and column not in chosen.values() and _may_be_relation(data, column):
            title = data.get_title(column)
            raise data.build_error(
                f"No title identifies the relation, which may be {title!r}. {COLUMNS_USAGE}"
            )
    return chosen


def _may_be_relation(data: SourceTable, column: int) -> bool:
    """Returns whether a column holds neither weights nor modifiers, judging by its title and its values."""
    has_numbers = data.matches_pattern(column, NUMBER_PATTERN)
    has_fractions = has_numbers and not data.matches_pattern(column, INTEGER_PATTERN)
    has_numeric_title = _NUMERIC_TITLE.fullmatch(normalize_title(data.get_title(column)))
    return not (has_fractions or has_numeric_title or is_modifier_column(data, column))


def _choose_by_position(
    data: SourceTable, lookup: NameLookup | None, train_columns: dict[str, int]
) -> dict[str, int]:
    """Returns the columns of the training file if they fit, or else the default order of the format."""
    columns = [column for column in data.list_data_columns(min(data.width, 3)) if column < data.width]
    roles: tuple[str, ...] = ROLES if len(columns) > 2 else ("head", "tail")
    if data.table.has_count_line and len(columns) == 3 and data.matches_pattern(1, INTEGER_PATTERN):
        roles = _OPENKE_ORDER
    chosen = dict(zip(roles, [*columns, data.width], strict=False))
    if any(chosen.get(role) != titled[0] for role, titled in match_titles(data.titles).items()):
        raise data.build_error(f"No titles identify the head and tail. {COLUMNS_USAGE}")
    if lookup and "relation" in train_columns and set(train_columns.values()) <= set(columns):
        has_same_order = data.estimate_fraction(train_columns["relation"], lookup.is_relation) > _MAJORITY
        return train_columns if has_same_order else chosen
    return chosen


def _check_extra_fields(data: SourceTable, chosen: dict[str, int], width: int, may_suggest: bool) -> None:
    """Stops at fields beyond `width`. It suggests to skip them if they are qualifiers of regular triples."""
    codes = data.table.codes
    extra_columns = [
        column
        for column in range(width, codes.shape[1])
        if column not in data.filter_columns
        and not (column < data.width and is_modifier_column(data, column))
    ]
    is_long = codes[:, extra_columns].any(axis=1)
    if not is_long.any():
        return
    is_regular = np.isin(codes[is_long, :width], codes[~is_long, :width]).mean() > _MIN_REGULAR_FRACTION
    has_more_tails = np.isin(codes[is_long, extra_columns[0]], codes[:, :width:2]).mean() > _MAJORITY
    roles = {column: role for role, column in chosen.items()}
    order = ",".join(roles.get(column, "_") for column in range(codes.shape[1]))
    raise data.build_error(
        f"{data.table.row_unit} {data.table.row_numbers[is_long.argmax()]} has more than {width} fields. "
        f"Quote any name that contains the delimiter. {COLUMNS_USAGE}",
        f"--columns {order}" if may_suggest and is_regular and not has_more_tails else "",
    )


def _find_contradiction(
    data: SourceTable, chosen: dict[str, int], lookup: NameLookup | None, is_explicit: bool
) -> str | None:
    """Returns how the values contradict `chosen`. Only strong evidence contradicts titles or `--columns`."""
    if _has_punctuation(data, chosen, is_explicit):
        return "The rows have brackets or final punctuation. Remove them, unless they are part of names."
    columns = [chosen[role] for role in ROLES if role in chosen]
    if len(columns) < len(ROLES) or max(columns) >= data.table.codes.shape[1]:
        return None
    if not lookup:
        return _compare_value_sets(data, columns, is_explicit)
    fractions = [data.estimate_fraction(column, lookup.is_relation) for column in columns]
    if not is_explicit and not fractions[1] and max(fractions) > _MAJORITY:
        return "The relations are in an entity column."
    return None


def _has_punctuation(data: SourceTable, chosen: dict[str, int], is_explicit: bool) -> bool:
    """Returns whether the rows are enclosed in brackets, or end with a terminator that the heads lack."""
    # A few names, or those of a titled column, may all end with a dot, as "Acme Inc." does.
    may_end_with_dot = is_explicit or len(data.sample_values(chosen["tail"])) < _MIN_NAME_COUNT
    terminator = r".+\s[.;]" if may_end_with_dot else r".+[.;]"
    return any(
        data.estimate_fraction(chosen["head"], re.compile(head).fullmatch) > _MAJORITY
        and data.estimate_fraction(chosen["tail"], re.compile(tail).fullmatch) > _MIN_PUNCTUATED_FRACTION
        for head, tail in ((r".*[^.;]", terminator), (_UNCLOSED_BRACKET, r".*[)\]}][,;.]?"))
    )


def _compare_value_sets(data: SourceTable, columns: list[int], is_explicit: bool) -> str | None:
    """Returns why the values of `columns` are unlike those of a head, a relation and a tail, or None."""
    value_sets = np.zeros((len(ROLES), len(data.table.dictionary)), bool)
    for value_set, column in zip(value_sets, columns, strict=True):
        value_set[data.table.codes[:, column]] = True
    heads, relations, tails = value_sets
    relation_count = relations.sum()
    has_many_relations = relation_count >= _MIN_NAME_COUNT
    if is_explicit and not has_many_relations:
        return None
    is_numeric = [data.matches_pattern(column, NUMBER_PATTERN) for column in columns]
    is_integer = [data.matches_pattern(column, INTEGER_PATTERN) for column in columns]
    min_similarity = _MIN_STRONG_SIMILARITY if is_explicit or sum(is_integer) > 1 else _MIN_SIMILARITY
    endpoint_similarity = _compute_similarity(heads, tails)
    relation_similarity = max(_compute_similarity(relations, heads), _compute_similarity(relations, tails))
    if relation_similarity >= max(min_similarity, _MIN_SIMILARITY_RATIO * endpoint_similarity):
        return "The relation column has the values of an entity column."
    if has_many_relations and data.titles and relation_count == len(data.table):
        return "The relation column has a different value in every row, as edge ids have."
    if has_many_relations and is_numeric[1] and not is_integer[1]:
        return "The relation column has only fractions or dates."
    if is_explicit or endpoint_similarity >= min_similarity:
        return None
    if is_numeric[2] and (not is_integer[2] or (not is_numeric[0] and has_many_relations)):
        return "The tail column has only numbers, as a column of weights has."
    if relation_count > min(heads.sum(), tails.sum()):
        return "The relation column has more values than an entity column."
    return None


def _compute_similarity(first: np.ndarray, second: np.ndarray) -> float:
    """Computes the Jaccard similarity of two sets, given as masks."""
    return np.count_nonzero(first & second) / np.count_nonzero(first | second)
