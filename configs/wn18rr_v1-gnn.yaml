max_nodes: 500
focus: 0
layers: 8
weight_decay: 2.0e-5
