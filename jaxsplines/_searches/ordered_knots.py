"""Not built yet."""

ordered_knots = NotImplemented
unconstrained_knots = NotImplemented
