"""The column titles that name a role, and the syntax of `--columns`."""

import re
from collections.abc import Sequence

from oneshot.errors import OneshotError

ROLES = ("head", "relation", "tail")
TYPE_ROLES = ("head_type", "tail_type")
LABEL_ROLES = ("entity", "label")
ALL_ROLES = ROLES + TYPE_ROLES + LABEL_ROLES

# The titles of each role in order of priority. The second group has other meanings too: beside "subject",
# the column "source" gives the provenance of a triple.
_ROLE_WORDS = {
    "head": ("head subject subj sub h s entity1 node1 e1 protein1 xindex xid xname", "src source from start"),
    "relation": (
        "predicate relation relationship rel pred r p property metaedge",
        "edge interaction link verb type label",
    ),
    "tail": (
        "tail object obj t o entity2 node2 e2 protein2 yindex yid yname",
        "dst dest destination target to end",
    ),
}
_SUFFIXES = ("", "id", "nodeid", "uri", "name", "label", "entity", "node", "index", "type")
_ROLE_TITLES = {
    word + suffix: (role, (is_generic, word_index, suffix_index))
    for role, word_groups in _ROLE_WORDS.items()
    for is_generic, words in enumerate(word_groups)
    for word_index, word in enumerate(words.split())
    for suffix_index, suffix in enumerate(_SUFFIXES)
    if suffix != "type" or role == "relation"
}
_NEO4J_TITLES = {":START_ID": "head", ":TYPE": "relation", ":END_ID": "tail"}
_ENTITY_TITLE = re.compile(r"((candidate|answer|entity|entitie|node|id|index|name|label|title|uri|iri)s?)+")
_TITLE_SUFFIX = re.compile(r"(node|entity)?(id|index|uri|name|label|title|type|category|kind|class)?$")


def normalize_title(title: str) -> str:
    """Returns the letters and digits of `title` in lower case."""
    return re.sub(r"[\W_]", "", title[:100].casefold())


def get_title_stem(title: str) -> str:
    """Returns the part of a title that related columns share, such as "source" for "source_node_id"."""
    return _TITLE_SUFFIX.sub("", normalize_title(title), count=1)


def is_title_word(cell: str) -> bool:
    """Returns whether `cell` is a common title. A short role word, such as "e1", is more often a name."""
    return bool(_ENTITY_TITLE.fullmatch(normalize_title(cell)) or (len(cell) >= 4 and match_titles([cell])))


def match_titles(titles: Sequence[str]) -> dict[str, list[int]]:
    """Returns the column index of each role that `titles` name, followed by those of equally valid titles."""
    matches: dict[str, list[tuple[tuple[int, int, int], int]]] = {}
    for column, title in enumerate(titles):
        match = _ROLE_TITLES.get(normalize_title(title))
        match = next(((role, (-1, 0, 0)) for word, role in _NEO4J_TITLES.items() if word in title), match)
        if match:
            matches.setdefault(match[0], []).append((match[1], column))
    columns_by_role = {}
    for role, role_matches in matches.items():
        (best_rank, best_column), *others = sorted(role_matches)
        columns_by_role[role] = [best_column]
        for rank, column in others:
            is_other_generic_word = best_rank[0] == 1 and rank[1] != best_rank[1]
            is_predicate_and_relation = role == "relation" and (best_rank[:2], rank[:2]) == ((0, 0), (0, 1))
            if rank == best_rank or is_other_generic_word or is_predicate_and_relation:
                columns_by_role[role].append(column)
    return columns_by_role


def parse_columns_option(columns: str | None) -> dict[str, int | str]:
    """Returns the column index or the title of each role in "_,head,tail,relation" or "head=a,tail=b".

    Raises:
        OneshotError: A role is unknown or repeated.
    """
    items = [item.strip() for item in columns.split(",")] if columns is not None else []
    matches = match_titles(["" if "=" in item else item for item in items])
    positional_roles = {indices[0]: role for role, indices in matches.items()}
    selection: dict[str, int | str] = {}
    for index, item in enumerate(items):
        role, separator, title = map(str.strip, positional_roles.get(index, item).partition("="))
        if not separator and role not in ROLES and (role == "_" or len(positional_roles) > 2):
            continue
        if role not in ALL_ROLES or role in selection:
            raise OneshotError(
                f"--columns {columns!r} has the unknown or repeated role {role!r}. Expected roles in the "
                "order of the file, such as _,head,tail,relation, or head=TITLE,relation=TITLE,tail=TITLE."
            )
        selection[role] = title if separator else index
    return selection
