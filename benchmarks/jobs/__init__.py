"""Each module here lists its `JOBS`, and becomes one table of the docs."""
