# For cold-start queries. This graph's validation split has none, so the values were selected on the validation
# triples of the static graph that are cold-start in FB15K23720-20 and -50; see docs/results.md.
max_nodes: 500
focus: 50
layers: 4
cut_off: 2
cut_off_answers: true
early_stop: false
