"""The kinds of term in an additive model. Inside, every one of them is a basis."""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsplines._bspline.evaluation import dense_rows
from jaxsplines._data.arrays import AnyArray, ArrayInput, as_array
from jaxsplines._data.columns import Column, Level, as_level, level_codes
from jaxsplines._data.pytrees import pytree, static
from jaxsplines._solve.lam import Lam
from jaxsplines._solve.roughness import PenaltyKind, Roughness
from jaxsplines._splines.basis import Basis, require_basis
from jaxsplines._splines.bsplines import BSplineBasis
from jaxsplines._splines.truncated_power import TruncatedPowerBasis


@pytree
class Penalized:
    """A spline term of `fit_additive` that adds `lam * penalty` to the objective.

    Args:
        basis: The spline space.
        lam: `(...)`, from 0 to infinity, in the column's own units. By default it is chosen.
        penalty: `"derivative"`, `"difference"` or `"ridge"`, as in `smooth`.
        order: Of the derivative or the differences.
    """

    basis: Basis
    lam: Lam | None
    roughness: Roughness = static()

    def __init__(
        self,
        basis: Basis,
        *,
        lam: ArrayInput | None = None,
        penalty: PenaltyKind = "derivative",
        order: int = 2,
    ) -> None:
        require_basis(basis)
        roughness = Roughness.checked(basis.space, penalty, order)
        if roughness.shrinks_level:
            raise ValueError(
                "A penalty of order 0 acts on the term's level, which the intercept takes. "
                'Use penalty="ridge" to shrink a term towards zero.'
            )
        vars(self).update(
            basis=basis, lam=None if lam is None else Lam.of(lam), roughness=roughness
        )

    def __repr__(self) -> str:
        return f"Penalized({self.basis!r}, penalty={self.roughness.kind!r})"


@pytree
class Linear:
    """A term of `fit_additive` that is a straight line in its column."""

    def __repr__(self) -> str:
        return "Linear()"


@pytree
class Factor:
    """A term of `fit_additive` with one effect for each level of its column, the first being 0.

    Args:
        levels: The values that the column may hold. By default those that it does hold,
            sorted, or in the order of a categorical column.
    """

    levels: tuple[Level, ...] | None = static()

    def __init__(self, levels: Iterable[Level] | None = None) -> None:
        known = None if levels is None else tuple(map(as_level, levels))
        if known is not None and (None in known or len(set(known)) < len(known)):
            raise ValueError(f"levels must be distinct and none of them missing, got {known}.")
        vars(self).update(levels=known)

    def __repr__(self) -> str:
        return "Factor()" if self.levels is None else f"Factor({list(self.levels)})"


TermSpec = Basis | Penalized | Linear | Factor
TermKind = Literal["spline", "linear", "factor"]


@dataclasses.dataclass(frozen=True)
class Label:
    """What is static about a fitted term."""

    name: Hashable
    kind: TermKind
    levels: tuple[Level, ...] | None = None
    roughness: Roughness | None = None

    def convert(self, column: Column, counted: AnyArray = True) -> AnyArray:
        """A column as the positions at which the term's basis is evaluated."""
        if self.levels is None:
            return as_array(column, f"Column {self.name!r}", dates=True)
        return level_codes(column, self.levels, self.name, counted)


def basis_of(term: TermSpec, levels: tuple[Level, ...] | None) -> Basis:
    """The basis whose columns, without the intercept, are the term's in R."""
    if levels is not None:
        return BSplineBasis(np.arange(1, len(levels)) - 0.5, 0, domain=(-0.5, len(levels) - 0.5))
    if isinstance(term, Penalized):
        return term.basis.with_linear_tails()
    return term if isinstance(term, Basis) else TruncatedPowerBasis(0, 1)


def bspline_values(basis: Basis, x: Array) -> Array:
    """`(..., m, bspline_count)`, and finite whatever x is."""
    entries = basis.solved_entries(jnp.where(jnp.isfinite(x), x, 0))
    return dense_rows(*entries, basis.solved_size)


def by_term(bases: Sequence[Basis], coefficients: Array) -> list[Array]:
    """Split the last axis into the intercept and each term's part."""
    ends = np.cumsum([1, *(basis.solved_size for basis in bases)])
    return jnp.split(coefficients, ends[:-1], axis=-1)
