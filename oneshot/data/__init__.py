"""Knowledge graphs from named datasets, directories, files and tables.

Importing this package imports neither torch nor pandas. pandas is imported when a source is parsed.
"""

from oneshot.data.datasets.catalog import DatasetStatus, known_name, list_datasets
from oneshot.data.datasets.demo import DEMO_QUERY
from oneshot.data.graph import KnowledgeGraph
from oneshot.data.load import load_dataset
from oneshot.data.vocabulary import Vocabulary

__all__ = [
    "DEMO_QUERY",
    "DatasetStatus",
    "KnowledgeGraph",
    "Vocabulary",
    "known_name",
    "list_datasets",
    "load_dataset",
]
