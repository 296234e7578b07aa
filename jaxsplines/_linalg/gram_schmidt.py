"""Dense least squares whose weights may differ by any factor.

Normal equations add the rows up, which rounds light ones away beside a heavy one. Modified
Gram-Schmidt, taking the longest column first, keeps each row's own digits. The weights stay apart
from the rows, so that equal rows remain exactly equal.

References:
    Bjorck (1996), Numerical Methods for Least Squares Problems, on stiff problems.
    Powell and Reid (1969), On applying Householder transformations to linear least squares
    problems, for why columns must be pivoted.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsplines._backend.arithmetic import divide_or_zero, pad_axis, safe_sqrt, take

# What rounding leaves of a row that has cancelled. A heavy weight would make information of it.
NOISE = 2.0**-48


class Orthogonalised(NamedTuple):
    """Columns that are orthogonal under the weights, and the least-squares solution."""

    columns: Array
    """`(series, size, rows)`."""
    multiples: Array
    """`(series, size, size)`: how much of each given column each of these holds."""
    dependent: Array
    """`(series, size)`: the columns of which nothing was left on the rows that are gauged."""
    held: Array
    """`(series, size)`: the columns that were left out of the solution."""
    weights: Array
    residuals: Array
    solution: Array

    @property
    def pivots(self) -> Array:
        """`(series, size)`: the squared length of each column, or 0 if it is held."""
        return jnp.where(self.held, 0, (self.weights[:, None] * self.columns**2).sum(axis=2))

    @property
    def scales(self) -> Array:
        """`(series, size, 1)`: what brings each column to unit length."""
        return divide_or_zero(1, safe_sqrt(self.pivots))[..., None]

    @property
    def leverages(self) -> Array:
        """`(series, rows)`: the diagonal of the hat matrix."""
        return self.weights * ((self.scales * self.columns) ** 2).sum(axis=1)

    def steps_along(self, columns: Array) -> Array:
        """`(series, k)`: the multiple of each of k columns that best explains the residuals."""
        return _projections(self.weights[:, None], columns, self.residuals[:, None])


def orthogonalise(
    columns: Array, target: Array, weights: Array, gauge: Array, floor: Array, held: Array
) -> Orthogonalised:
    """Minimise `sum(weights * (target - solution @ columns)**2)`.

    Args:
        columns: `(series, size, rows)`, with rows of about unit size.
        target: `(series, rows)`, as are `weights` and `gauge`.
        gauge: A column is dependent once its squared length under these weights is below the
            `(series,)` floor. Only the rows whose gauge is 0 then decide its multiple.
        held: `(series, size)`: the columns whose multiple is to be 0.
    """
    series, size, rows = columns.shape
    index = jnp.arange(size + 1)[None]
    # The target is one more column, and rows without weight record the multiples.
    identity = jnp.broadcast_to(jnp.eye(size + 1, size), (series, size + 1, size))
    start = jnp.concatenate([jnp.concatenate([columns, target[:, None]], axis=1), identity], axis=2)
    padded, gauge = (pad_axis(a, 0, size, axis=1)[:, None] for a in (weights, gauge))
    eligible = pad_axis(~held, 0, 1, axis=1)

    def cleaned(matrix: Array, done: Array) -> Array:
        """Clear the rows that the solution meets. Clearing part of a row would make a new one."""
        fixed, left = lax.stop_gradient(matrix), ~done[..., None]
        small = jnp.abs(fixed) < NOISE * jnp.abs(fixed[..., rows:]).max(axis=2, keepdims=True)
        used_up = (small | ~left | pad_axis(held, 0, 1, axis=1)[..., None]).all(
            axis=1, keepdims=True
        )
        used_up &= (jnp.arange(rows + size) < rows)[None, None]
        return matrix - jnp.where(used_up & small & left, fixed, 0)

    def step(carry: tuple[Array, Array, Array], _: None) -> tuple[tuple[Array, ...], None]:
        matrix, done, dependent = carry
        faint = (gauge * matrix**2).sum(axis=2) <= floor[:, None]
        dependent = jnp.where(done, dependent, faint & (index < size))
        matrix = jnp.where(dependent[..., None] & (gauge > 0), 0, matrix)
        lengths = jnp.where(eligible & ~done, (padded * matrix**2).sum(axis=2), -1)
        longest = lengths.argmax(axis=1, keepdims=True)
        chosen = (index == longest) & (lengths >= 0)
        pivot = take(matrix, longest[..., None], axis=1)
        done |= chosen
        ratios = _projections(padded, pivot, matrix)
        ratios = jnp.where(done | ~chosen.any(axis=1, keepdims=True), 0, ratios)
        return (cleaned(matrix - ratios[..., None] * pivot, done), done, dependent), None

    none = jnp.zeros_like(start[..., 0], bool)
    (matrix, _, dependent), _ = lax.scan(step, (cleaned(start, none), none, none), length=size)  # type: ignore[arg-type]
    columns, multiples = matrix[..., :rows], matrix[..., rows:]
    parts = columns[:, :-1], multiples[:, :-1], dependent[:, :-1], held, weights
    return Orthogonalised(*parts, residuals=columns[:, -1], solution=-multiples[:, -1])


def _projections(weights: Array, onto: Array, vectors: Array) -> Array:
    """The multiple of `onto` that is nearest to each vector, along the last axis."""
    # Scaled first, so that no derivative squares a weight.
    length = lax.stop_gradient((weights * onto**2).sum(axis=-1, keepdims=True))
    dual = divide_or_zero(weights * onto, length)
    return divide_or_zero((dual * vectors).sum(axis=-1), (dual * onto).sum(axis=-1))
