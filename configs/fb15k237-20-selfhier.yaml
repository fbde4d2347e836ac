model: selfhier
direct: 2
beam: 64
