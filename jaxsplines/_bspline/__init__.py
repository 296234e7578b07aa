"""B-splines on plain arrays: values, span lookup, calculus and spline spaces."""
