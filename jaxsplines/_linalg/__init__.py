"""Banded and dense factorisations, for many small matrices at once."""
