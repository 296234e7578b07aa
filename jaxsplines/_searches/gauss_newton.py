"""Not built yet."""

gauss_newton = NotImplemented
