"""Recognizing the names of the graph that a table refers to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from oneshot.data.vocabulary import UNKNOWN_ID, Vocabulary

if TYPE_CHECKING:
    from oneshot.data.readers.table import Table

NamePredicate = Callable[[str], bool]
"""Returns whether a string is a name in a graph."""


@dataclass(frozen=True)
class NameLookup:
    """Recognizes the names of the graph that a table refers to. They resolve most layout ambiguities.

    Attributes:
        is_entity: Returns whether a string names an entity.
        is_relation: Returns whether a string names a relation.
        column_names: The non-empty header cells of the graph's training file, if it had a header.
    """

    is_entity: NamePredicate
    is_relation: NamePredicate
    column_names: list[str] | None = None

    @classmethod
    def from_vocabulary(cls, vocabulary: Vocabulary) -> "NameLookup":
        """Returns the lookup for the names and labels of `vocabulary`."""
        return cls(
            is_entity=lambda name: bool(vocabulary.find_entities(name)),
            is_relation=lambda name: vocabulary.find_relation_id(name) != UNKNOWN_ID,
        )

    @classmethod
    def from_triples(cls, triples: "Table", titles: list[str]) -> "NameLookup":
        """Returns the lookup for the names in `triples`. It creates no Python string for an entity."""

        def is_entity(name: str) -> bool:
            code = triples.dictionary.index(name).as_py()
            return code > 0 and bool((triples.codes[:, ::2] == code).any())

        relations = set(triples.decode_strings(np.flatnonzero(np.bincount(triples.codes[:, 1]))))
        return cls(is_entity, relations.__contains__, [title for title in titles if title])

    def is_known(self, name: str) -> bool:
        """Returns whether `name` names a relation or an entity."""
        return self.is_relation(name) or self.is_entity(name)


@dataclass(frozen=True)
class ParseHints:
    """Information that helps to infer the dialect of a file. Self-describing formats ignore it.

    Attributes:
        min_fields: The minimum number of fields that a row should have.
        lookup: The names of the graph that the file refers to, if that graph is already loaded.
    """

    min_fields: int
    lookup: NameLookup | None = None
