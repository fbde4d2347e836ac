# The published settings. The reference loss is batch_size^2 times the mean loss, so its weight decay of 8.9e-5
# is divided by batch_size^2.
model: paper
node_ratio: 0.1
layers: 8
width: 128
attention: 64
activation: relu
start: relation
shortcut: false
concat: false
readout: linear
learning_rate: 1.1e-3
weight_decay: 1.391e-6
dropout: 0.019
hidden_share: 0.05
batch_size: 8
