"""Not built yet."""

smooth = NotImplemented
