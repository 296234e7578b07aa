"""`interpolate`: the spline through every point."""
