"""`fit_free_knots` and `fit_adaptive`: least squares in the knots too."""
