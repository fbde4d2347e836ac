"""Times every feature through the Python API and the command line: python -m benchmarks.speed"""
