"""Trainable splines, as plain pytrees whose leaves are their parameters and nothing else."""

from jaxsplines.nn._kan import KANLayer
from jaxsplines.nn._learnable import LearnableSpline

__all__ = ["KANLayer", "LearnableSpline"]
