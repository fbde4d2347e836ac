max_nodes: 500
focus: 1000
layers: 4
weight_decay: 5.0e-5
hidden_share: 0.05
cut_off: 0
early_stop: false
