"""Not built yet."""

fit_adaptive = NotImplemented
