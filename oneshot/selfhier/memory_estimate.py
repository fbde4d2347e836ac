"""Estimates of the memory that SelfHier needs in addition to its GNN."""

BYTES_PER_FLOAT = 4

# Empirical counts of the floats that are alive at the peak.
PATH_FLOATS_PER_CHANNEL = 24  # The activations of one path, for each channel and Transformer layer.
TRAINING_FLOATS_PER_PATH_AND_TOKEN = 64  # The entity logits of all networks, and their gradients.
TRAINING_FLOATS_PER_GNN_CHANNEL_AND_TOKEN = 5  # The token vectors.
TRAINING_ACTIVATION_COPIES = 16  # All networks, in the forward and the backward pass.
DECODING_FLOATS_PER_PATH_AND_TOKEN = 4
DECODING_ACTIVATION_COPIES = 2  # The caches of networks R and E.

ADJACENCY_BYTES_PER_TRIPLE = 200
RULE_MINING_BYTES = 500e6  # The sampled walks, whose number is capped.


def estimate_generator_bytes(
    *,
    vocabulary_size: int,
    paths_per_query: int,
    beam_width: int,
    gnn_channels: int,
    generator_channels: int,
    num_generator_layers: int,
) -> float:
    """Estimates the generator's peak bytes for one query, in training or in decoding, whichever is larger.

    Args:
        vocabulary_size: The number of entity tokens of a query.
        paths_per_query: The number of target paths in training.
        beam_width: The number of partial paths in decoding.
        gnn_channels: The width of the GNN.
        generator_channels: The width of each Transformer.
        num_generator_layers: The number of layers of each Transformer.
    """
    floats_per_path = PATH_FLOATS_PER_CHANNEL * generator_channels * num_generator_layers
    training_floats_per_token = (
        TRAINING_FLOATS_PER_PATH_AND_TOKEN * paths_per_query
        + TRAINING_FLOATS_PER_GNN_CHANNEL_AND_TOKEN * gnn_channels
    )
    training_floats = (
        training_floats_per_token * vocabulary_size
        + TRAINING_ACTIVATION_COPIES * paths_per_query * floats_per_path
    )
    decoding_floats = beam_width * (
        DECODING_FLOATS_PER_PATH_AND_TOKEN * vocabulary_size + DECODING_ACTIVATION_COPIES * floats_per_path
    )
    return BYTES_PER_FLOAT * max(training_floats, decoding_floats)


def estimate_embedding_bytes(num_entities: int, num_relations: int, generator_channels: int) -> float:
    """Estimates the bytes of TransE's embeddings. An entity table is counted among the model's parameters."""
    return BYTES_PER_FLOAT * (num_entities + 2 * num_relations) * generator_channels


def estimate_preprocessing_bytes(num_triples: int) -> float:
    """Estimates the bytes of the adjacency lists and of rule mining."""
    return ADJACENCY_BYTES_PER_TRIPLE * num_triples + RULE_MINING_BYTES
