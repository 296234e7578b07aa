"""Optimisers that know nothing of splines, and run on many series at once."""
