"""Not built yet."""

interpolate = NotImplemented
