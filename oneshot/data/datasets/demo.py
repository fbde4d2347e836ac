"""The `demo` dataset: synthetic families, towns and employers, whose triples follow rules with exceptions.

    citizen of      born in, then located in
    speaks          citizen of, then official language; often a parent's language too
    lives in        works for, then based in; or else the spouse's town
    grandparent of  parent of, twice

Only these four relations are held out, so the graph nearly always has a path that implies a held-out triple.
"""

import random
from dataclasses import replace
from itertools import permutations, product
from pathlib import Path

import numpy as np

from oneshot.data.datasets.spec import DatasetSpec, LoadOptions
from oneshot.data.graph import HELD_OUT_SPLITS, SPLITS, KnowledgeGraph
from oneshot.data.readers.options import DEFAULT_READ_OPTIONS

DEMO_QUERY = ("Ada Marwick", "citizen of")
"""A head and a relation whose answer is in the test split, and follows from the head's birthplace."""

_SEED = 7
_NUM_FAMILIES = 110
_MAX_CHILDREN = 3
_EXCEPTION_PROBABILITY = 0.05
_PARENT_LANGUAGE_PROBABILITY = 0.3
_HELD_OUT_PROBABILITY = 0.07  # For each held-out split.
_DERIVED_RELATIONS = ("citizen of", "speaks", "lives in", "grandparent of")

_COUNTRY_STEMS = "Aldor Brev Calder Dorn Elvar Fenn Galv Halv Istrel Jorv Kestr Lorn Morv Norr Ostr Perr"
_TOWN_PREFIXES = "Amber Birch Cinder Dun Ember Frost Gull Heron Ivy Juniper Kiln Lark"
_TOWN_SUFFIXES = "bay ford gate haven mere wold"
_EMPLOYER_PREFIXES = "Anvil Beacon Comet Dial Echo Flint Gable Helm Iris Jade"
_EMPLOYER_SUFFIXES = "Books Foods Labs Mills Optics Rail Tools"
_SURNAME_PREFIXES = "Mar Ash Bel Cor Dray Fal Gar Hol Kel Lin Nor Pel Quen Ros Tal"
_SURNAME_SUFFIXES = "wick by combe dell holt low ton stead"
_FIRST_NAMES = (
    "Ada Bram Cleo Dev Edda Finn Gita Hugo Ines Jon Kira Leo Mina Nils Oda Pavel Rhea Sami Tove Uma Vik "
    "Wren Yara Zeno"
)


class DemoDatasetSpec(DatasetSpec):
    """The demo dataset, which is generated in memory."""

    downloadable = False

    def load_graph(self, options: LoadOptions, directory: Path | None = None) -> KnowledgeGraph:
        from oneshot.data.readers.directory import read_sources

        graph = read_sources(self.name, generate_demo_triples(), DEFAULT_READ_OPTIONS)
        # The triples are generated, so the notes on their source and its columns tell the user nothing.
        return replace(graph, notes=tuple(note for note in graph.notes if not note.startswith("Read ")))


DEMO_DATASET = DemoDatasetSpec("demo")


def generate_demo_triples() -> dict[str, np.ndarray]:
    """Returns the names in the triples of each split, shape [num_triples, 3]. The result is deterministic."""
    rng = random.Random(_SEED)
    generator = _TripleGenerator(rng)
    for surname in _combine_words(_SURNAME_PREFIXES, _SURNAME_SUFFIXES)[:_NUM_FAMILIES]:
        generator.add_family(surname)

    split_probabilities = [1 - 2 * _HELD_OUT_PROBABILITY, _HELD_OUT_PROBABILITY, _HELD_OUT_PROBABILITY]
    splits: dict[str, list[tuple[str, str, str]]] = {split: [] for split in SPLITS}
    for head, relation, tail in dict.fromkeys(generator.triples):
        if (head, relation) == DEMO_QUERY:
            split = "test"
        elif relation in _DERIVED_RELATIONS:
            split = rng.choices(SPLITS, split_probabilities)[0]
        else:
            split = "train"
        splits[split].append((head, relation, tail))
    for split in HELD_OUT_SPLITS:
        rng.shuffle(splits[split])  # Any prefix is then an unbiased sample.
    return {split: np.array(triples, dtype=object) for split, triples in splits.items()}


def _combine_words(prefixes: str, suffixes: str, separator: str = "") -> list[str]:
    """Joins each word of `prefixes` with each word of `suffixes`."""
    return [separator.join(pair) for pair in product(prefixes.split(), suffixes.split())]


class _TripleGenerator:
    """Accumulates triples: first those of countries, towns and employers, and then one family at a time."""

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.language_of_country = {f"{stem}ia": f"{stem}ish" for stem in _COUNTRY_STEMS.split()}
        self.countries = list(self.language_of_country)
        towns = _combine_words(_TOWN_PREFIXES, _TOWN_SUFFIXES)
        self.country_of_town = self._assign_evenly(towns, self.countries)
        self.towns = list(self.country_of_town)
        employers = _combine_words(_EMPLOYER_PREFIXES, _EMPLOYER_SUFFIXES, separator=" ")
        self.town_of_employer = self._assign_evenly(employers, self.towns)
        self.employers = list(self.town_of_employer)
        self.town_of_person: dict[str, str] = {}
        self.language_of_person: dict[str, str] = {}

        mappings = {
            "official language": self.language_of_country,
            "located in": self.country_of_town,
            "based in": self.town_of_employer,
        }
        self.triples = [
            (head, relation, tail) for relation, mapping in mappings.items() for head, tail in mapping.items()
        ]

    def add_family(self, surname: str) -> None:
        """Adds three generations. The head of `DEMO_QUERY` is the first grandparent of her family."""
        unused_names = [f"{first_name} {surname}" for first_name in _FIRST_NAMES.split()]
        self.rng.shuffle(unused_names)
        unused_names.sort(key=lambda name: name == DEMO_QUERY[0])  # Names are popped from the end.
        first_grandparent = self._add_person(unused_names.pop())
        grandparents = self._add_spouse(first_grandparent, unused_names.pop())
        for child in self._add_children(grandparents, unused_names):
            parents = self._add_spouse(child, unused_names.pop())
            for grandchild in self._add_children(parents, unused_names):
                self.triples += [(grandparent, "grandparent of", grandchild) for grandparent in grandparents]

    def _add_spouse(self, person: str, spouse: str) -> list[str]:
        """Adds the new person `spouse`, married to `person`, and returns the couple."""
        self._add_person(spouse, spouse=person)
        self.triples += [(person, "married to", spouse), (spouse, "married to", person)]
        return [person, spouse]

    def _add_children(self, parents: list[str], unused_names: list[str]) -> list[str]:
        """Adds the children of `parents`, and returns their names, which are popped from `unused_names`."""
        num_children = self.rng.randint(1, _MAX_CHILDREN)
        children = [self._add_person(unused_names.pop(), parent=parents[0]) for _ in range(num_children)]
        self.triples += [(parent, "parent of", child) for parent, child in product(parents, children)]
        self.triples += [(child, "sibling of", sibling) for child, sibling in permutations(children, 2)]
        return children

    def _add_person(self, name: str, parent: str | None = None, spouse: str | None = None) -> str:
        """Adds the triples whose head is the person `name`, apart from kinship, and returns `name`."""
        birthplace = self._apply_noise(self.town_of_person[parent] if parent else None, self.towns)
        country = self.country_of_town[birthplace]
        if name != DEMO_QUERY[0]:
            country = self._apply_noise(country, self.countries)
        self.language_of_person[name] = self.language_of_country[country]
        self.triples += [
            (name, "born in", birthplace),
            (name, "citizen of", country),
            (name, "speaks", self.language_of_person[name]),
        ]
        if parent and self.rng.random() < _PARENT_LANGUAGE_PROBABILITY:
            self.triples.append((name, "speaks", self.language_of_person[parent]))
        if spouse:
            town = self.town_of_person[spouse]
        else:
            employer = self.rng.choice(self.employers)
            town = self.town_of_employer[employer]
            self.triples.append((name, "works for", employer))
        self.town_of_person[name] = self._apply_noise(town, self.towns)
        self.triples.append((name, "lives in", self.town_of_person[name]))
        return name

    def _apply_noise(self, value: str | None, choices: list[str]) -> str:
        """Returns `value`, or a random choice with `_EXCEPTION_PROBABILITY` and whenever `value` is None."""
        if value and self.rng.random() > _EXCEPTION_PROBABILITY:
            return value
        return self.rng.choice(choices)

    def _assign_evenly(self, keys: list[str], values: list[str]) -> dict[str, str]:
        """Maps the shuffled `keys` to `values` in round-robin order."""
        shuffled_keys = self.rng.sample(keys, len(keys))
        return {key: values[index % len(values)] for index, key in enumerate(shuffled_keys)}
