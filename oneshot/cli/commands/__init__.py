"""The commands. Typer builds each one's flags from its signature, and its help from its docstring.

A command imports heavy modules only when it runs, so that `--help` does not load PyTorch.
"""
