# For cold-start queries. This graph's validation split has none, so the values were selected on the validation
# triples of the static graph that are cold-start in NELL23K-50; see docs/results.md.
max_nodes: 500
focus: 1000
layers: 5
votes: false
cut_off: 2
cut_off_answers: true
early_stop: false
