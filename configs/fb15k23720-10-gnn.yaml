# Chosen on the cold-start validation triples of benchmarks/selfhier.py.
max_nodes: 500
focus: 50
layers: 4
cut_off: 2
cold_start: true
early_stop: false
