"""Checks the GPU code against the CPU, and measures its speed: python -m benchmarks.gpu"""
