focus: 50
layers: 5
hidden_share: 0.1429
