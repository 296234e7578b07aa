"""Searches over fits: selection, free knots and additive models."""
