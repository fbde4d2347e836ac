"""Selecting and ranking the answers to one query."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class TopKOptions:
    """Which answers to list. Answers are ordered by descending score, and ties by ascending id.

    Attributes:
        k: The maximum number of answers per query, at least 1.
        include_known: Whether answers that the graph already contains are eligible.
        candidate_ids: The sorted ids of the eligible entities, or None for all entities.
    """

    k: int
    include_known: bool = False
    candidate_ids: np.ndarray | None = None

    def get_eligible_ids(self, known_mask: np.ndarray) -> np.ndarray:
        """Returns the sorted ids that may be listed, given the mask of known answers [num_entities]."""
        if self.candidate_ids is None:
            return np.flatnonzero(~known_mask | self.include_known)
        return self.candidate_ids[~known_mask[self.candidate_ids] | self.include_known]

    def select_top_k(self, scores: np.ndarray, known_mask: np.ndarray) -> np.ndarray:
        """Selects the best eligible answers.

        Args:
            scores: The score of each entity, shape [num_entities].
            known_mask: Whether each entity is a known answer, shape [num_entities].

        Returns:
            At most `k` entity ids, best first.
        """
        eligible_ids = self.get_eligible_ids(known_mask)
        if len(eligible_ids) > self.k:
            eligible_scores = scores[eligible_ids]
            kth_score = np.partition(eligible_scores, -self.k)[-self.k]
            eligible_ids = eligible_ids[eligible_scores >= kth_score]
        order = np.argsort(-scores[eligible_ids], kind="stable")
        return eligible_ids[order[: self.k]]

    def compute_answer_ranks(
        self, scores: np.ndarray, known_mask: np.ndarray, answer_ids: np.ndarray
    ) -> np.ndarray:
        """Computes the 1-based positions that given answers would have in the list if `k` were unlimited.

        Args:
            scores: The score of each entity, shape [num_entities].
            known_mask: Whether each entity is a known answer, shape [num_entities].
            answer_ids: The answers to rank, shape [num_answers]. They need not be eligible.

        Returns:
            One plus the number of eligible entities that precede each answer, shape [num_answers].
        """
        eligible_ids = self.get_eligible_ids(known_mask)
        eligible_ids = eligible_ids[scores[eligible_ids] >= scores[answer_ids].min()]
        answer_keys = _build_sort_keys(scores, answer_ids)
        # Only the answers are sorted, since there may be millions of eligible entities.
        sorted_answer_keys = np.sort(answer_keys)
        next_answer_index = sorted_answer_keys.searchsorted(_build_sort_keys(scores, eligible_ids), "right")
        num_preceding = np.bincount(next_answer_index, minlength=len(answer_ids)).cumsum()
        return 1 + num_preceding[sorted_answer_keys.searchsorted(answer_keys)]


def _build_sort_keys(scores: np.ndarray, entity_ids: np.ndarray) -> np.ndarray:
    """Returns keys that order entities by descending score, then by ascending id.

    `searchsorted` takes a single key. NumPy compares complex numbers by real part, then by imaginary part,
    and does so much faster than it compares structured arrays.
    """
    keys = np.empty(len(entity_ids), np.complex128)
    keys.real = -scores[entity_ids]
    keys.imag = entity_ids
    return keys
