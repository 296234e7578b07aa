"""The deviance of a tile of series as a function of the unknowns c, for any design and family."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._solve.design import Design
from jaxsplines._solve.families import Family


class Quadratic(NamedTuple):
    """The deviance after a step d in the unknowns: `deviance - 2 score'd + d' gram d`."""

    deviance: Array
    """`(series,)`."""
    score: Array
    """`(size, series)`. For least squares and a step from zero, it is `B'Wy`."""
    gram: Array
    """`B'WB`, stored as the design stores it."""


class Loss(NamedTuple):
    """Arrays are `(series, n)` and finite, and absent points have no weight."""

    design: Design
    family: Family
    y: Array
    weights: Array
    offset: Array | None
    alike: Array | None = None
    """Whether all series have one design and the same weights; None if that is not worth asking."""

    def link(self, unknowns: Array) -> Array:
        """`B c + offset`. It is 0 at absent points, where its mean might overflow."""
        values = self.design.values(unknowns)
        if self.family.is_quadratic:
            return values
        return jnp.where(
            self.weights > 0, values if self.offset is None else values + self.offset, 0
        )

    def score(self, unknowns: Array) -> Array:
        """Minus half the gradient of the deviance, from the residuals themselves."""
        residuals = self.family.expand(self.y, self.link(unknowns)).residual
        return self.design.project(self.weights * residuals)

    def gram(self, unknowns: Array) -> Array:
        """Half the Hessian of the deviance."""
        weights = self.weights * self.family.expand(self.y, self.link(unknowns)).curvature
        return self._normal_equations(weights, jnp.zeros_like(weights))[0]

    def near(self, unknowns: Array) -> Quadratic:
        """The deviance to second order, for a step from these unknowns."""
        loss, residual, curvature = self.family.expand(self.y, self.link(unknowns))
        gram, score = self._normal_equations(self.weights * curvature, self.weights * residual)
        least = (self.weights * self.family.least_loss(self.y)).sum(axis=1)
        return Quadratic(2 * ((self.weights * loss).sum(axis=1) - least), score, gram)

    def working_problem(self, unknowns: Array | None = None) -> tuple[Array, Array, Array]:
        """The least-squares problem that matches the loss near some unknowns or a first guess.

        Returns:
            At each point, the working weight W; W times the working response; and the deviance
            that this problem has where the unknowns are zero.
        """
        family, weights = self.family, self.weights
        if unknowns is None or family.is_quadratic:
            link = family.first_guess(self.y, weights)
        else:
            link = self.link(unknowns)
        _, residual, curvature = family.expand(self.y, link)
        curve = link if self.offset is None else link - self.offset
        response = curvature * curve + residual
        deviances = family.deviances(self.y, link) + curve * (residual + response)
        return weights * curvature, weights * response, weights * deviances

    def working_quadratic(self, unknowns: Array | None = None) -> Quadratic:
        """The normal equations of `working_problem`, for a step from zero."""
        weights, response, deviances = self.working_problem(unknowns)
        gram, score = self._normal_equations(weights, response)
        return Quadratic(deviances.sum(axis=1), score, gram)

    def _normal_equations(self, weights: Array, values: Array) -> tuple[Array, Array]:
        """One Gram matrix serves all series, if they turn out to be alike."""
        if self.alike is None or len(weights) == 1:
            return self.design.normal_equations(weights, values)

        def gram_of(weights: Array) -> Array:
            return self.design.normal_equations(weights, weights)[0]

        shape = jax.eval_shape(gram_of, weights).shape
        gram = lax.cond(
            self.alike,
            lambda: jnp.broadcast_to(gram_of(weights[:1]), shape),
            lambda: gram_of(weights),
        )
        return gram, self.design.project(values)
