"""Devices, threads, the allocator, process groups, signals and random streams."""
