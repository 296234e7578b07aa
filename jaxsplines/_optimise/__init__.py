"""Optimisers that see only the function to minimise, and run on many series at once."""
