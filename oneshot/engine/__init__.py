"""Settings, model families, run directories, and the public workflows that connect the lower layers."""
