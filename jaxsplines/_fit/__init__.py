"""`fit`, and what every fitter does before and after its solve."""
