"""`fit_additive`: sums of terms in the columns of a table."""
