"""Time jaxsplines beside its peers: `python -m benchmarks --help`."""
