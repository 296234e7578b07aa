"""The one solver, which minimises a loss plus penalties for every fitter."""
