"""One script for each published measurement. A script times its baselines in the same run."""
