"""The inputs of a model: the message-passing graph, candidate features and batches of queries."""

from oneshot.features.batch import QueryBatch, build_query_batch, repeat_query_on_subgraphs
from oneshot.features.candidate_features import (
    CandidateFeature,
    ComponentFeature,
    DegreeFeature,
    FrequencyFeature,
    TypeAffinityFeature,
    build_default_features,
    scale_log_probability,
)
from oneshot.features.graph_context import GraphContext, SampledQueries
from oneshot.features.regression import RegressionFeature
from oneshot.features.similarity import SimilarityFeature, get_attribute_index

__all__ = [
    "CandidateFeature",
    "ComponentFeature",
    "DegreeFeature",
    "FrequencyFeature",
    "GraphContext",
    "QueryBatch",
    "RegressionFeature",
    "SampledQueries",
    "SimilarityFeature",
    "TypeAffinityFeature",
    "build_default_features",
    "build_query_batch",
    "get_attribute_index",
    "repeat_query_on_subgraphs",
    "scale_log_probability",
]
