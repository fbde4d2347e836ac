# For budgets of 20 minutes and more: oneshot train --dataset WN18RR --config wn18rr-long-gnn.yaml --minutes 45
width: 64
layers: 8
learning_rate: 0.003
