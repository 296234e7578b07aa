"""Not built yet."""

fit_free_knots = NotImplemented
