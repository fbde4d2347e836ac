focus: 0
votes: false
layers: 7
