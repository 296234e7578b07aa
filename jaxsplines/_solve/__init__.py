"""The solver, which minimises a loss plus penalties in any basis, and the search for lam."""
