"""`smooth`, and the exact cubic smoothing spline."""
