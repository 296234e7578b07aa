"""The fitters, and the `Fit` that they return."""
