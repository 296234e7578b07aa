"""Fit hard, ragged series with every fitter, and compare them with 200-digit solves.

`python -m tests.sweep` runs the whole sweep, and `test_sweep.py` a slice of it.
"""
