"""`Spline` and the bases."""
