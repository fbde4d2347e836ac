"""The mapping between the names of a graph's entities and relations and their ids."""

import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain

from oneshot.errors import OneshotError
from oneshot.formatting import format_names, suggest_names
from oneshot.result_format import unescape_formula

UNKNOWN_ID = -1
"""The result of looking up a name that identifies no entity or relation."""

_MAX_LISTED_NAMES = 40
_MAX_NAME_SCANS = 8
_MAX_LABEL_LENGTH = 1000  # Characters. A longer label is truncated.
# Replaces no-break spaces and typographic quotes with ASCII, and deletes zero-width characters.
_TYPOGRAPHY_TO_ASCII = str.maketrans("\xa0\u202f\u2018\u2019\u201c\u201d", "  ''\"\"", "\u200b\ufeff")


@dataclass(frozen=True, repr=False)
class Vocabulary:
    """Maps names to ids. An id is an index into a list, and relation ids never count inverses.

    Attributes:
        entities: The entity names.
        relations: The relation names.
        labels: A readable label for some or all entity names. Labels need not be unique.
        relation_labels: A readable label for some or all relation names.

    Example:
        >>> Vocabulary(["Q90", "Q142"], ["capital of"], {"Q142": "France"}).entity_id("France")
        1
    """

    entities: list[str]
    relations: list[str]
    labels: dict[str, str] = field(default_factory=dict)
    relation_labels: dict[str, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"Vocabulary(entities={len(self.entities)}, relations={len(self.relations)})"

    def entity_id(self, name: str) -> int:
        """Returns the id of the entity with this name, or else of the only entity with this label.

        Raises:
            OneshotError: No entity has the name or label, or several have the label.
        """
        entity_id = self.find_entity_id(str(name))
        if entity_id == UNKNOWN_ID:
            raise OneshotError(self.format_entity_error(str(name)))
        return entity_id

    def relation_id(self, name: str) -> int:
        """Returns the id of the relation with this name, or else of the only relation with this label.

        Raises:
            OneshotError: No relation has the name.
        """
        relation_id = self.find_relation_id(str(name))
        if relation_id == UNKNOWN_ID:
            raise OneshotError(self.format_relation_error(str(name)))
        return relation_id

    def find_entity_id(self, name: str) -> int:
        """Returns the same id as `entity_id`, or `UNKNOWN_ID` where that raises an error."""
        matches = self.find_entities(name)
        return self._entity_ids[matches[0]] if len(matches) == 1 else UNKNOWN_ID

    def find_relation_id(self, name: str) -> int:
        """Returns the same id as `relation_id`, or `UNKNOWN_ID` where that raises an error."""
        for variant in _iter_name_variants(name):
            if variant in self._relation_ids:
                return self._relation_ids[variant]
        return UNKNOWN_ID

    def find_entities(self, name: str, toggle_quotes: bool = True) -> list[str]:
        """Finds the entity with this name, or else all entities with this label.

        An exact match has priority. Otherwise the lookup ignores surrounding whitespace, the Unicode form,
        the angle brackets of an IRI and the escaping of a spreadsheet formula.

        Args:
            name: An entity name or label.
            toggle_quotes: Also try `name` with surrounding double quotes added or removed.

        Returns:
            The names of the matching entities, which may be none.
        """
        for variant in _iter_name_variants(name, toggle_quotes):
            if variant in self._entity_ids:
                return [variant]
            if variant in self._entities_by_label:
                return self._entities_by_label[variant]
        return self._entities_by_normalized_text.get(_normalize_name(name), [])

    def with_labels(
        self, rows: Iterable[tuple[str, str]], target: str | None = None, keep_unknown: bool = False
    ) -> "Vocabulary":
        """Returns a copy in which the first label of each name in `rows` replaces any existing one.

        Args:
            rows: Pairs of a name and its label.
            target: "entity" or "relation". By default a name is a relation only if it is not an entity.
            keep_unknown: Also keep the labels of names that the graph lacks, for entities added later.
        """
        unlabeled = Vocabulary(self.entities, self.relations)
        labels: dict[str, str] = {}
        relation_labels: dict[str, str] = {}
        for name, raw_label in rows:
            label = " ".join(raw_label.split())[:_MAX_LABEL_LENGTH]
            if target != "relation" and (entity_id := unlabeled.find_entity_id(name)) != UNKNOWN_ID:
                labels.setdefault(self.entities[entity_id], label)
            elif target != "entity" and (relation_id := unlabeled.find_relation_id(name)) != UNKNOWN_ID:
                relation_labels.setdefault(self.relations[relation_id], label)
            elif target != "relation" and keep_unknown:
                labels.setdefault(name, label)
        return replace(
            self, labels=self.labels | labels, relation_labels=self.relation_labels | relation_labels
        )

    def find_confusable_names(self) -> list[list[str]]:
        """Returns pairs of distinct entity names, or relation names, that are equal after normalization."""
        pairs = []
        for names in (self.entities, self.relations):
            affected_keys = {
                _normalize_name(name)
                for name in names
                if not name.isascii() and _normalize_name(name) != name
            }
            if not affected_keys:
                continue
            keyed_names = ((_normalize_name(name), name) for name in names)
            groups = _group_by_key((key, name) for key, name in keyed_names if key in affected_keys)
            pairs += [group[:2] for group in groups.values() if len(group) > 1]
        return pairs

    def format_entity_error(self, name: str) -> str:
        """Formats the error message for a `name` that is unknown or an ambiguous label, with suggestions."""
        matches = self.find_entities(name)
        if matches:
            return (
                f"{len(matches):,} entities have the label {name!r}: "
                f"{format_names(matches, _MAX_LISTED_NAMES)}. Give one of these."
            )
        hint = suggest_names(name, [*self.entities, *self._entities_by_label])
        return f"The graph has no entity {format_names([name])}.{hint}"

    def format_relation_error(self, name: str) -> str:
        """Formats the error message for an unknown relation `name`, with suggestions."""
        hint = suggest_names(name, [*self.relations, *self.relation_labels.values()])
        if not hint:
            hint = f" Its relations are {format_names(self.relations, _MAX_LISTED_NAMES)}."
        return f"The graph has no relation {format_names([name])}.{hint}"

    @cached_property
    def _entity_ids(self) -> "_NameIndex":
        return _NameIndex(self.entities)

    @cached_property
    def _relation_ids(self) -> dict[str, int]:
        exact_ids = {name: index for index, name in enumerate(self.relations)}
        normalized_ids = {_normalize_name(name): index for name, index in exact_ids.items()}
        names_by_label = _group_by_key(
            (label, name) for name, label in self.relation_labels.items() if name in exact_ids
        )
        label_ids = {label: exact_ids[names[0]] for label, names in names_by_label.items() if len(names) == 1}
        return label_ids | normalized_ids | exact_ids

    @cached_property
    def _entities_by_label(self) -> dict[str, list[str]]:
        return _group_by_key((label, name) for name, label in self.labels.items() if name in self._entity_ids)

    @cached_property
    def _entities_by_normalized_text(self) -> dict[str, list[str]]:
        """The entities of each normalized name or label. ASCII text is omitted, since it is unchanged."""
        name_pairs = ((name, name) for name in self.entities)
        label_pairs = ((label, name) for label, names in self._entities_by_label.items() for name in names)
        pairs = chain(name_pairs, label_pairs)
        return _group_by_key((_normalize_name(text), name) for text, name in pairs if not text.isascii())


class _NameIndex:
    """Maps distinct names to their indices. A few scans of millions of names are faster than hashing them."""

    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._ids: dict[str, int] = {}  # The results of the scans, and later all names.
        self._num_scans = 0
        self._is_complete = False

    def __contains__(self, name: str) -> bool:
        return self[name] != UNKNOWN_ID

    def __getitem__(self, name: str) -> int:
        if name not in self._ids and not self._is_complete:
            self._num_scans += 1
            if self._num_scans > _MAX_NAME_SCANS:
                self._ids = dict(zip(self._names, range(len(self._names)), strict=True))
                self._is_complete = True
            else:
                with suppress(ValueError):
                    self._ids[name] = self._names.index(name)
        return self._ids.get(name, UNKNOWN_ID)


def _group_by_key(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for key, name in pairs:
        groups.setdefault(key, []).append(name)
    return groups


def _normalize_name(name: str) -> str:
    """Normalizes accents, spaces and quotes, whose Unicode form editors and systems change silently."""
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", name).translate(_TYPOGRAPHY_TO_ASCII)


def _iter_name_variants(name: str, toggle_quotes: bool = True) -> Iterator[str]:
    """Yields `name`, and then the strings from which another program may have derived it."""
    yield name
    name = name.strip()
    yield name
    yield _normalize_name(name)
    if name.startswith("<") and name.endswith(">"):  # An IRI in N-Triples syntax.
        yield name[1:-1]
    yield unescape_formula(name)
    if toggle_quotes:
        is_quoted = name.startswith('"') and name.endswith('"')
        yield name[1:-1] if is_quoted else f'"{name}"'
