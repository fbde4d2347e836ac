# For budgets of 30 minutes and more: oneshot train --dataset FB15k-237 --config fb15k-237-long-gnn.yaml --minutes 45
width: 64
layers: 5
learning_rate: 0.003
