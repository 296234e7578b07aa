"""A layer of a Kolmogorov-Arnold network: Liu et al. (2024), KAN: Kolmogorov-Arnold networks.

The paper adds a SiLU to each spline. Here that term is linear, so each edge is exactly a spline.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxsplines._backend.arithmetic import clamp, einsum
from jaxsplines._backend.settings import own_settings
from jaxsplines._backend.sharding import with_inferred_sharding
from jaxsplines._bspline.recursion import refined_coefficients
from jaxsplines._data.arrays import AnyArray, ArrayInput, whole_number
from jaxsplines._data.pytrees import pytree, replace
from jaxsplines._splines.spline import TAILS, Spline
from jaxsplines.nn._edge_sums import sum_over_edges
from jaxsplines.nn._grid import STANDARD, Grid


@own_settings
@pytree
class KANLayer:
    """`y[o] = sum(weights[i, o] * u[i] + s[i, o](u[i]) for i in inputs)`, with splines s.

    u is x, scaled so that its domain is `(-1, 1)`. Beyond the domain each spline keeps its end
    value, and only the linear term goes on. The splines start at zero, so a new layer is linear.

    Args:
        inputs: The number of features that go in, on the last axis.
        outputs: The number that come out.
        knots: The count of uniform interior knots, or their positions: `(K,)` or `(inputs, K)`.
        degree: From 1 to 15.
        key: Draws the weights, with variance `1 / inputs`.
        domain: Where the splines can bend: `(lower, upper)` or `(inputs, 2)`.
        learn_knots: Whether each input's knots are parameters. They stay in order.

    Example:
        >>> layer = KANLayer(2, 5, knots=3, key=jax.random.key(0))
        >>> layer(jnp.zeros((100, 2))).shape, layer.refine().knots.shape
        ((100, 5), (2, 7))
    """

    weights: Array
    """The weights of the linear term, `(inputs, outputs)`."""
    coefficients: Array
    """The B-spline coefficients of each edge, `(inputs, K + degree + 1, outputs)`."""
    grid: Grid
    """Its one leaf, `grid.params`, exists if the knots are learned."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        knots: int | ArrayInput = 8,
        degree: int = 3,
        *,
        key: Array,
        domain: ArrayInput = STANDARD,
        learn_knots: bool = False,
    ) -> None:
        inputs, outputs = whole_number(inputs, "inputs", 1), whole_number(outputs, "outputs", 1)
        grid = Grid.checked(knots, degree, domain, (inputs,))
        vars(self).update(
            weights=jax.random.normal(key, (inputs, outputs)) * inputs**-0.5,
            coefficients=jnp.zeros((inputs, grid.size, outputs)),
            grid=grid.learned() if learn_knots else grid,
        )

    def __call__(self, x: ArrayInput) -> Array:
        """Map `(..., inputs)` to `(..., outputs)`. A NaN in x makes its own row NaN."""
        points, dtype = self.grid.as_input(x, "x", self.coefficients)
        return self._apply(self.grid.standardise(points, dtype))

    @property
    def knots(self) -> AnyArray:
        """The interior knots, `(inputs, K)`, in the caller's units."""
        return self.grid.interior_knots()

    @property
    def spline(self) -> Spline:
        """The `(inputs, outputs)` edge functions, linear term included; NaN beyond the domain."""
        line = self.weights[..., None] * self.grid.greville(self.weights.dtype)[:, None]
        return self.grid.spline(self.coefficients.mT + line, TAILS["nan"])

    def refine(self, factor: int = 2) -> "KANLayer":
        """The same function, with each span cut into `factor` equal ones.

        The parameters change shape, so the optimiser needs a new state.
        """
        return self._refined(whole_number(factor, "factor", 1))

    def __repr__(self) -> str:
        shape = getattr(self.coefficients, "shape", None)
        return f"KANLayer({self.grid.describe()}, coefficients of shape {shape})"

    @jax.jit
    def _apply(self, u: Array) -> Array:
        return with_inferred_sharding(KANLayer._outputs, self, u)

    def _outputs(self, u: Array) -> Array:
        inputs, outputs = self.weights.shape
        rows = u.reshape(-1, inputs)
        missing = jnp.isnan(rows)
        rows = jnp.where(missing, 0, rows)
        grid, inside = self.grid, clamp(rows, *jnp.asarray(STANDARD, u.dtype))
        coefficients = self.coefficients.astype(u.dtype)
        values = sum_over_edges(grid.knot_vector(u.dtype), coefficients, grid.degree, inside)
        values += einsum("mi,io->mo", rows, self.weights.astype(u.dtype))
        values = jnp.where(missing.any(axis=-1, keepdims=True), jnp.nan, values)
        return values.reshape(*u.shape[:-1], outputs)

    @functools.partial(jax.jit, static_argnums=1)
    def _refined(self, factor: int) -> "KANLayer":
        grid, dtype = self.grid, self.coefficients.dtype
        old, new = (grid.knot_vector(dtype, cuts)[:, None] for cuts in (1, factor))
        coefficients = refined_coefficients(old, self.coefficients.mT, grid.degree, new)
        return replace(self, coefficients=coefficients.mT, grid=grid.refined(factor))
