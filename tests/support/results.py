"""Result tables that need no model."""

import numpy as np
import pandas as pd


def build_answer_table(triples):
    """Returns the table that `Run.predict` would give for these named triples."""
    table = pd.DataFrame(triples, columns=["head", "relation", "tail"])
    row_indices = np.arange(len(table))
    return table.assign(rank=1 + row_indices, score=-0.5, known=row_indices % 2 == 1, probability=0.5)
