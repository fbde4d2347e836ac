# The values of NELL23K. They are not tuned for this dataset.
model: selfhier
max_nodes: 500
focus: 1000
layers: 5
early_stop: false
