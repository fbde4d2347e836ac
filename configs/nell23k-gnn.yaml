max_nodes: 500
focus: 1000
layers: 5
votes: false
early_stop: false
