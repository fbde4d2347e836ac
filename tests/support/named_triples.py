"""Converts the id triples of a graph to names."""


def get_named_triples(graph, split):
    """Returns the triples of `split`, in order, as (head, relation, tail) names."""
    entities = graph.vocabulary.entities
    relations = graph.vocabulary.relations
    triples = getattr(graph, split)
    return [(entities[head], relations[relation], entities[tail]) for head, relation, tail in triples]
