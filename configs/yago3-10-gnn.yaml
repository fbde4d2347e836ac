# The derived defaults of the 52% subset in docs/results.md. Not validated on the full dataset.
max_nodes: 1000
edge_ratio: 1
restart: 0.15
layers: 6
