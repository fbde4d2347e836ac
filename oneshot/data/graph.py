"""The knowledge graph type that every model trains on."""

import hashlib
from dataclasses import dataclass, field, replace

import numpy as np

from oneshot.data.vocabulary import UNKNOWN_ID, Vocabulary
from oneshot.errors import OneshotError
from oneshot.formatting import format_count, format_names

SPLITS = ("train", "valid", "test")
HELD_OUT_SPLITS = ("valid", "test")
LIMIT_SAMPLE_SEED = 1  # Not the validator's seed, so the sample is not the one that selected the checkpoint.


@dataclass(frozen=True, eq=False)
class KnowledgeGraph:
    """Three disjoint sets of triples over one vocabulary, without added inverse triples.

    Attributes:
        name: The canonical name of a registered dataset, or else the stem of the file or directory.
        vocabulary: The mapping between names and ids.
        train: Head, relation and tail ids in the order of the source, int64 with shape [num_triples, 3].
        valid: Held-out triples for model selection, in the same form.
        test: Held-out triples for the final evaluation, in the same form.
        fixed_relation_order: Whether a `relations.txt` file defined the relation ids.
        generated_splits: Which of "valid" and "test" loading sampled from the training triples, because the
            source lacked them. A split that the source provided is never listed.
        notes: Load messages: one sentence for each item that loading skipped, dropped or found unusual.
        negatives: The fixed evaluation negatives of "valid" and "test", if the dataset defines them. Entity
            ids, int32 with shape [2, num_triples, num_negatives]: first for tail queries, then for head
            queries.
        entity_types: The type id of each entity, shape [num_entities], if the dataset has types. Such a
            dataset stores a symmetric relation in both directions.
    """

    name: str
    vocabulary: Vocabulary
    train: np.ndarray
    valid: np.ndarray
    test: np.ndarray
    fixed_relation_order: bool = False
    generated_splits: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    negatives: dict[str, np.ndarray] = field(default_factory=dict)
    entity_types: np.ndarray | None = None

    @property
    def own_split(self) -> bool:
        """Whether loading generated at least one split. `generated_splits` says which."""
        return bool(self.generated_splits)

    @property
    def num_entities(self) -> int:
        """The number of entities, over all splits."""
        return len(self.vocabulary.entities)

    @property
    def num_relations(self) -> int:
        """The number of relations, without inverses."""
        return len(self.vocabulary.relations)

    def summary(self) -> list[str]:
        """Returns one sentence with the numbers of entities, relations and triples, followed by `notes`."""
        entities = f"{self.num_entities:,} entities"
        if self.vocabulary.labels:
            entities += f" ({len(self.vocabulary.labels):,} with a label)"
        relations = format_count(self.num_relations, "relation")
        split_sizes = ", ".join(f"{len(getattr(self, split)):,} {split}" for split in SPLITS)
        return [f"{self.name}: {entities}, {relations}; {split_sizes} triples.", *self.notes]

    def check_ids(self) -> None:
        """Checks that all ids are in the vocabulary. The kernels do not check bounds.

        Raises:
            ValueError: An entity id or a relation id is out of range.
        """
        for split in SPLITS:
            triples = getattr(self, split)
            if not triples.size:
                continue
            if triples.min() < 0:
                raise ValueError(f"{split} ids must be non-negative, got {triples.min()}")
            max_entity_id = max(triples[:, 0].max(), triples[:, 2].max())
            if max_entity_id >= self.num_entities:
                raise ValueError(f"{split} entity ids must be below {self.num_entities}, got {max_entity_id}")
            max_relation_id = triples[:, 1].max()
            if max_relation_id >= self.num_relations:
                raise ValueError(
                    f"{split} relation ids must be below {self.num_relations}, got {max_relation_id}"
                )

    def compute_fingerprint(self) -> str:
        """Returns the SHA-256 hex digest of the training and validation triples.

        It identifies the data that model selection depends on, so it omits the test triples and the names.
        Use `has_same_data` to compare those too.
        """
        digest = hashlib.sha256(np.ascontiguousarray(self.train).data)
        digest.update(np.ascontiguousarray(self.valid).data)
        return digest.hexdigest()

    def has_same_data(self, other: "KnowledgeGraph") -> bool:
        """Returns whether `other` has the same entities, relations and splits. Labels may differ."""
        return (
            self.vocabulary.entities == other.vocabulary.entities
            and self.vocabulary.relations == other.vocabulary.relations
            and all(np.array_equal(getattr(self, split), getattr(other, split)) for split in SPLITS)
        )

    def get_held_out_triples(self, split: str, limit: int | None = None) -> np.ndarray:
        """Returns the triples at `select_held_out_indices(split, limit)`, shape [num_triples, 3]."""
        indices = self.select_held_out_indices(split, limit)
        return getattr(self, split)[indices]

    def select_held_out_indices(self, split: str, limit: int | None = None) -> np.ndarray:
        """Returns the ascending indices of at most `limit` triples of a held-out split.

        They are the first ones, unless the split has `negatives`. OGB's splits do, and can be sorted by
        relation, so they get a fixed random sample, which contains the sample of every smaller `limit`.

        Args:
            split: "test" or "valid".
            limit: The maximum number of indices. Defaults to all.

        Raises:
            OneshotError: `split` or `limit` is invalid.
        """
        if split not in HELD_OUT_SPLITS:
            raise OneshotError(f"split must be test or valid, got {split!r}.")
        if limit is not None and limit < 1:
            raise OneshotError(f"limit must be at least 1, got {limit}.")
        num_triples = len(getattr(self, split))
        if limit is None or split not in self.negatives:
            return np.arange(num_triples)[:limit]
        return np.sort(np.random.default_rng(LIMIT_SAMPLE_SEED).permutation(num_triples)[:limit])

    def with_relations(self, relations: list[str]) -> "KnowledgeGraph":
        """Returns a copy of this graph whose relation ids are indices into `relations`.

        Args:
            relations: The relation names of a trained model.

        Raises:
            OneshotError: A triple uses a relation that `relations` lacks.
        """
        ids_by_name = {name: index for index, name in enumerate(relations)}
        new_ids = np.array(
            [ids_by_name.get(name, UNKNOWN_ID) for name in self.vocabulary.relations], dtype=np.int64
        )
        splits = {split: getattr(self, split).copy() for split in SPLITS}
        used_ids = np.unique(np.concatenate([triples[:, 1] for triples in splits.values()]))
        missing_names = [self.vocabulary.relations[index] for index in used_ids if new_ids[index] < 0]
        if missing_names:
            raise OneshotError(
                f"{self.name} has relations that the model was not trained on: "
                f"{format_names(missing_names)}. Rename or remove them, or train on a graph that has them."
            )
        for triples in splits.values():
            triples[:, 1] = new_ids[triples[:, 1]]
        return replace(
            self,
            vocabulary=replace(self.vocabulary, relations=list(relations)),
            fixed_relation_order=self.fixed_relation_order and relations == self.vocabulary.relations,
            **splits,
        )
