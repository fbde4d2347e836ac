# Small enough to train in seconds.
max_nodes: 300
focus: 50
layers: 4
steps: 200
