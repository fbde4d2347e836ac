# The published settings. The reference loss is batch_size^2 times the mean loss, so its weight decay of 9.5e-4
# is divided by batch_size^2.
model: paper
node_ratio: 0.1
layers: 8
width: 64
attention: 2
activation: relu
start: binary
shortcut: false
concat: true
readout: linear
learning_rate: 1.0e-3
weight_decay: 5.938e-5
dropout: 0.195
hidden_share: 0.005
batch_size: 4
