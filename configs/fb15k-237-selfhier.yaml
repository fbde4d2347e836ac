# The values of FB15K237-20. They are not tuned for this dataset.
model: selfhier
direct: 2
cut_off: 0
early_stop: false
