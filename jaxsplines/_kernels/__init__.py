"""Numerical kernels on plain arrays. They import nothing from the layers above."""
