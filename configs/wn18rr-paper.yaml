# The published settings. The reference loss is batch_size^2 times the mean loss, so its weight decay of 3.9e-4
# is divided by batch_size^2.
model: paper
node_ratio: 0.1
layers: 8
width: 256
attention: 8
activation: identity
start: relation
shortcut: true
concat: false
readout: dot
learning_rate: 1.0e-4
weight_decay: 1.523e-6
dropout: 0.004
hidden_share: 0.05
batch_size: 16
