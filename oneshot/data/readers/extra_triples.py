"""Reading triples that extend a loaded graph at prediction time."""

import warnings
from dataclasses import replace
from typing import Any

import pandas as pd

from oneshot.data.readers.column_roles import ROLES, parse_columns_option
from oneshot.data.readers.name_lookup import NameLookup
from oneshot.data.readers.name_resolution import ReadResult, resolve_names
from oneshot.data.readers.options import DEFAULT_READ_OPTIONS, ReadOptions
from oneshot.data.readers.triples import PAIR_RELATION, read_triples
from oneshot.data.vocabulary import Vocabulary
from oneshot.errors import OneshotWarning
from oneshot.formatting import format_count, format_names, suggest_names

_MAX_LISTED_ENTITIES = 5
# The search for similar names takes time in proportion to the new entities times the existing ones.
_MAX_CHECKED_ENTITIES = 20
_MAX_COMPARED_PAIRS = 1_000_000


def read_extra_triples(
    vocabulary: Vocabulary, source: Any, options: ReadOptions = DEFAULT_READ_OPTIONS
) -> tuple[Vocabulary, ReadResult]:
    """Reads triples that may introduce new entities, but not new relations.

    Args:
        vocabulary: The names of the graph. It is not modified.
        source: A file, DataFrame or list of triples.
        options: The user's options. A `columns` that names only some roles is meant for the queries of the
            same command, and is ignored.

    Returns:
        The vocabulary with the new entities appended, and the triples' ids with shape [num_triples, 3].

    Raises:
        OneshotError: The source cannot be read, or has an unknown relation or an ambiguous label.
    """
    required_roles = {"head", "tail"} if PAIR_RELATION in vocabulary.relations else set(ROLES)
    if not required_roles <= parse_columns_option(options.columns).keys():
        options = replace(options, columns=None)
    triples = read_triples(source, options, lookup=NameLookup.from_vocabulary(vocabulary))
    entity_names = triples.table.decode_strings(pd.unique(triples.table.codes[:, ::2].ravel()))
    # Between tabs, a spreadsheet quotes a name that has a comma. Any other quotes make a different name.
    new_entities = [
        name
        for name in entity_names
        if name != "?" and not vocabulary.find_entities(name, toggle_quotes="," in name)
    ]
    extended = (
        replace(vocabulary, entities=vocabulary.entities + new_entities) if new_entities else vocabulary
    )
    ids = resolve_names(triples.table, ROLES, extended, has_header=bool(triples.titles))

    notes = list(triples.notes)
    if new_entities:
        count = format_count(len(new_entities), "new entity", "new entities")
        notes.append(f"The facts have {count}: {format_names(new_entities, _MAX_LISTED_ENTITIES)}.")
        _warn_on_misspellings(new_entities, vocabulary, triples.table.source_name)
    return extended, ReadResult(ids, notes, triples.where_titles)


def _warn_on_misspellings(new_entities: list[str], vocabulary: Vocabulary, source_name: str) -> None:
    """Warns about the new entities that resemble an existing name or label, and about any unchecked ones."""
    known_names = [*vocabulary.entities, *vocabulary.labels.values()]
    num_checked = min(_MAX_CHECKED_ENTITIES, 1 + _MAX_COMPARED_PAIRS // len(known_names))
    for name in new_entities[:num_checked]:
        hint = suggest_names(name, known_names)
        if hint:
            message = f"{source_name}: the graph has no entity {format_names([name])}, so it is added.{hint}"
            warnings.warn(message, OneshotWarning, stacklevel=2)
    if len(new_entities) > num_checked:
        message = (
            f"{source_name} adds {len(new_entities):,} entities, of which only the first {num_checked} were "
            f"checked for misspellings. The others are {format_names(new_entities[num_checked:])}."
        )
        warnings.warn(message, OneshotWarning, stacklevel=2)
