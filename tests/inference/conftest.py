import pytest


@pytest.fixture(scope="session")
def demo_triples(demo_run):
    """The triples of each split of the demo graph, as lists of (head, relation, tail) names."""
    graph = demo_run.graph
    entities = graph.vocabulary.entities
    relations = graph.vocabulary.relations
    splits = {"train": graph.train, "valid": graph.valid, "test": graph.test}
    return {
        split: [(entities[head], relations[relation], entities[tail]) for head, relation, tail in triples]
        for split, triples in splits.items()
    }
