"""Not built yet."""

penalty_matrix = NotImplemented
