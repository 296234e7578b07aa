"""A trainable curve, or one for each feature.

A monotone curve is the integral of a spline whose coefficients a softplus keeps positive, after
Ramsay (1988), Monotone regression splines in action.
"""

import functools
from collections.abc import Callable
from typing import Literal, TypeAlias, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsplines._backend.settings import own_settings
from jaxsplines._backend.sharding import with_inferred_sharding
from jaxsplines._bspline.evaluation import evaluate
from jaxsplines._bspline.recursion import differentiate, refined_coefficients
from jaxsplines._data.arrays import (
    AnyArray,
    ArrayInput,
    as_array,
    float_dtype,
    is_traced,
    one_of,
    whole_number,
    with_rank,
)
from jaxsplines._data.pytrees import pytree, replace, static
from jaxsplines._splines.spline import TAILS, Spline
from jaxsplines.nn._grid import STANDARD, Grid
from jaxsplines.nn._monotone import Monotone

Direction: TypeAlias = Literal["increasing", "decreasing"]
LayerExtrapolation: TypeAlias = Literal["linear", "constant"]

_SIGNS = {"increasing": 1, "decreasing": -1}
# In standard positions. It keeps the inverse and the logarithm of the slope finite.
_LEAST_SLOPE = 1e-4
# The standard deviation of the starting noise, as a share of the step between coefficients.
_JITTER = 0.1


@own_settings
@pytree
class LearnableSpline:
    """A spline that is applied to each element of x, and whose coefficients are parameters.

    Args:
        knots: The count of uniform interior knots, or their positions: `(K,)` or `(features, K)`.
        degree: From 1 to 15.
        key: Perturbs the starting curve. Without one, it is not random.
        features: How many curves there are, one for each entry of x's last axis. By default
            one curve serves x of any shape.
        domain: `(lower, upper)` or `(features, 2)`.
        learn_knots: Whether each curve's knots are parameters. They stay in order.
        constraint: `"increasing"` or `"decreasing"`: strictly so, whatever the parameters.
        extrapolate: `"linear"` or `"constant"`, beyond the domain.
        init: A function of x for the curve to start near. By default, the line from -1 to 1
            across the domain (from 1 to -1 if decreasing).

    Example:
        >>> warp = LearnableSpline(constraint="increasing", key=jax.random.key(0))
        >>> round(float(warp.inverse(warp(0.25))), 5)
        0.25
    """

    params: Array
    """`(size,)` or `(features, size)`: the B-spline coefficients. Under a constraint, the
    mean of the curve's end values, and then the slope's coefficients before a softplus."""
    grid: Grid
    """Its one leaf, `grid.params`, exists if the knots are learned."""
    constraint: Direction | None = static()
    extrapolate: LayerExtrapolation = static()

    def __init__(
        self,
        knots: int | ArrayInput = 8,
        degree: int = 3,
        *,
        key: Array | None = None,
        features: int | None = None,
        domain: ArrayInput = STANDARD,
        learn_knots: bool = False,
        constraint: Direction | None = None,
        extrapolate: LayerExtrapolation = "linear",
        init: Callable[[np.ndarray], ArrayInput] | None = None,
    ) -> None:
        shape = () if features is None else (whole_number(features, "features", 1),)
        if constraint is not None:
            one_of(constraint, "constraint", get_args(Direction))
        grid = Grid.checked(knots, degree, domain, shape)
        start = _starting_coefficients(grid, init, constraint)
        vars(self).update(
            params=_starting_params(grid, start, constraint, key),
            grid=grid.learned() if learn_knots else grid,
            constraint=constraint,
            extrapolate=one_of(extrapolate, "extrapolate", get_args(LayerExtrapolation)),
        )

    def __call__(self, x: ArrayInput, derivative: int = 0) -> Array:
        """The value or a derivative at each element of x, which is `(..., features)` if given."""
        points, dtype = self.grid.as_input(x, "x", self.params)
        derivative = whole_number(derivative, "derivative")
        return self._at(self.grid.standardise(points, dtype), derivative)

    def inverse(self, y: ArrayInput) -> Array:
        """The x at which a monotone curve is y; NaN where constant tails never reach y."""
        if self.constraint is None:
            raise ValueError('Only a monotone spline has an inverse: pass constraint="increasing".')
        values, dtype = self.grid.as_input(y, "y", self.params)
        return self._inverse(values.astype(dtype))

    @property
    def knots(self) -> AnyArray:
        """The interior knots, `(K,)` or `(features, K)`, in the caller's units."""
        return self.grid.interior_knots()

    @property
    def spline(self) -> Spline:
        """The curves as they are now, with the batch shape `()` or `(features,)`."""
        coefficients = self.params
        if self.constraint is not None:
            coefficients = self._sign * self._increasing(self.params.dtype).coefficients
        return self.grid.spline(coefficients, TAILS[self.extrapolate])

    def refine(self, factor: int = 2) -> "LearnableSpline":
        """The same function, with each span cut into `factor` equal ones.

        The parameters change shape, so the optimiser needs a new state.
        """
        return self._refined(whole_number(factor, "factor", 1))

    def __repr__(self) -> str:
        shape = getattr(self.params, "shape", None)
        details = [*filter(None, [self.constraint]), self.grid.describe()]
        return f"LearnableSpline({', '.join(details)}, params of shape {shape})"

    @property
    def _sign(self) -> int:
        return _SIGNS[self.constraint or "increasing"]

    def _increasing(self, dtype: np.dtype) -> Monotone:
        """Build the monotone curve in standard positions, negated if it is decreasing."""
        params = self.params.astype(dtype)
        slopes = _LEAST_SLOPE + jax.nn.softplus(params[..., 1:])
        knot_vector, linear = self.grid.knot_vector(dtype), self.extrapolate == "linear"
        return Monotone(knot_vector, self._sign * params[..., :1], slopes, linear)

    @functools.partial(jax.jit, static_argnums=2)
    def _at(self, u: Array, derivative: int) -> Array:
        def along_rows(layer: LearnableSpline, u: Array) -> Array:
            grid, tails = layer.grid, TAILS[layer.extrapolate]
            if layer.constraint is None:
                arrays = grid.knot_vector(u.dtype), layer.params.astype(u.dtype)
                values = evaluate(*arrays, grid.degree, tails, u, derivative)
            else:
                values = layer._sign * layer._increasing(u.dtype)(u, derivative)
            scale = grid.radius[..., None] ** -derivative
            return values * with_rank(scale.astype(u.dtype), u.ndim - 1)

        return self._elementwise(along_rows, u)

    @jax.jit
    def _inverse(self, y: Array) -> Array:
        def along_rows(layer: LearnableSpline, y: Array) -> Array:
            return layer.grid.absolute(layer._increasing(y.dtype).inverse(layer._sign * y))

        return self._elementwise(along_rows, y)

    def _elementwise(self, along_rows: Callable[..., Array], array: Array) -> Array:
        """Apply a function of `(features, m)` or `(m,)` points to an input of any shape."""

        def apply(layer: LearnableSpline, array: Array) -> Array:
            return along_rows(layer, array.reshape(-1, *self.grid.shape).T).T.reshape(array.shape)

        return with_inferred_sharding(apply, self, with_rank(array, 0)).reshape(array.shape)

    @functools.partial(jax.jit, static_argnums=1)
    def _refined(self, factor: int) -> "LearnableSpline":
        finer = self.grid.refined(factor)
        old, new = (self.grid.knot_vector(self.params.dtype, cuts) for cuts in (1, factor))
        if self.constraint is None:
            params = refined_coefficients(old, self.params, finer.degree, new)
        else:
            slopes = jax.nn.softplus(self.params[..., 1:])
            slopes = refined_coefficients(old[..., 1:-1], slopes, finer.degree - 1, new[..., 1:-1])
            params = _monotone_params(self.params[..., :1], slopes, floor=1e-12)
        return replace(self, params=params, grid=finer)


def _monotone_params(level: Array, slopes: Array, floor: float = _LEAST_SLOPE) -> Array:
    """Invert the softplus. Slopes stay above a `floor`, so that training can raise them."""
    slopes = jnp.maximum(slopes, floor)
    return jnp.concatenate([level, slopes + jnp.log(-jnp.expm1(-slopes))], axis=-1)


def _starting_coefficients(
    grid: Grid, init: Callable[[np.ndarray], ArrayInput] | None, constraint: Direction | None
) -> AnyArray:
    """Sample `init` at the Greville abscissae, which reproduces lines and keeps monotonicity."""
    sites = grid.greville(np.float64) + np.zeros((*grid.shape, 1))
    if init is None:
        return _SIGNS[constraint or "increasing"] * sites
    values = as_array(init(grid.restore(sites).T), "The result of init").T
    if values.shape != sites.shape:
        raise ValueError(f"init must keep the shape {sites.T.shape}, but gave {values.T.shape}.")
    if not is_traced(values):
        if not np.isfinite(values).all():
            raise ValueError("init must be finite on the whole domain, ends included.")
        if constraint is not None and (_SIGNS[constraint] * np.diff(values) < 0).any():
            raise ValueError(f"init must be {constraint}, as the constraint asks.")
    return values


@functools.partial(jax.jit, static_argnums=2)
def _starting_params(
    grid: Grid, start: Array, constraint: Direction | None, key: Array | None
) -> Array:
    start = start.astype(float_dtype())
    noise = 0 if key is None else _JITTER * jax.random.normal(key, start.shape, start.dtype)
    if constraint is None:
        return start + noise * (2 / (grid.size - 1))
    rising = _SIGNS[constraint] * start
    _, slopes = differentiate(grid.knot_vector(start.dtype), rising, grid.degree)
    return _monotone_params((start[..., :1] + start[..., -1:]) / 2, slopes - _LEAST_SLOPE) + noise
