"""Test an additive model against a smaller one, and each unpenalised term by Wald's statistic.

With an estimated scale a gain in deviance is referred to the F distribution, and with a known one
to chi-squared. See McCullagh and Nelder (1989), Generalized Linear Models.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import betainc, gammaincc

from jaxsplines._additive import rows
from jaxsplines._additive.estimate import AdditiveEstimate
from jaxsplines._additive.fitted_term import Term
from jaxsplines._backend.series_map import map_series
from jaxsplines._data.arrays import is_traced
from jaxsplines._results.summary import quantiles

# A larger model's deviance may exceed a nested one's by this share, through rounding.
_ROUNDING = 1e-5


class Comparison(NamedTuple):
    """A test between nested models, for each response; NaN where there is none to make."""

    statistic: Array
    """F for Gaussian errors; otherwise the fall in deviance, which is chi-squared."""
    df: Array
    """The difference in rank."""
    p_value: Array


def compare(larger: AdditiveEstimate, smaller: AdditiveEstimate) -> Comparison:
    """Check that two models are nested, and test the larger one's gain."""
    if any(lam is not None for lam in (*larger.lams, *smaller.lams)):
        raise ValueError("The test holds for unpenalised models only. Compare aic or gcv instead.")
    kinds = [f"{fit.family.name} of shape {fit.status.shape}" for fit in (larger, smaller)]
    if kinds[0] != kinds[1]:
        raise ValueError(
            f"Nested models share their family and responses, but these are {' and '.join(kinds)}."
        )
    names = [label.name for label in larger.labels]
    if extra := [label.name for label in smaller.labels if label.name not in names]:
        raise ValueError(f"The models are not nested: only the smaller has the term {extra[0]!r}.")
    same_rows = larger.n_points == smaller.n_points
    if not is_traced(same_rows) and not same_rows.all():
        raise ValueError(
            "The models were fitted to different numbers of rows. Leave the rows with a "
            "missing value in the larger model's columns out of both."
        )
    deviance = smaller.statistics.deviance
    df, gain = larger.edf - smaller.edf, deviance - larger.statistics.deviance
    nested = same_rows & (df > 0) & (gain >= -_ROUNDING * deviance)
    if not is_traced(nested) and not nested.any():
        raise ValueError(
            "The models are not nested: call compare on the one of higher rank, which must "
            "fit at least as closely."
        )
    return _test(larger, jnp.where(nested, jnp.maximum(gain, 0), jnp.nan), df)


def term_lines(fit: AdditiveEstimate) -> list[str]:
    """A table with a row for each term; for a batch, of medians."""
    terms = [Term(fit, index) for index in range(len(fit.labels))]
    width = 2 + max(len(str(name)) for name in ("term (median)", *(term.name for term in terms)))
    heading = "term (median)" if fit.status.ndim else "term"
    titles = ("edf", "lam", "chi-squared" if fit.family.known_scale else "F", "p")
    lines = [f"{heading:<{width}}{'kind':<10}" + "".join(f"{title:>12}" for title in titles)]
    for index, term in enumerate(terms):
        if fit.lams[index] is not None:
            values = [term.edf, term.lam, np.nan, np.nan]
        else:
            test = _test(fit, _wald(fit, index), term.edf)
            values = [term.edf, np.nan, test.statistic, test.p_value]
        medians = [quantiles(np.asarray(value, np.float64).ravel(), [0.5])[0] for value in values]
        cells = "".join(" " * 12 if np.isnan(value) else f"{value:>12.5g}" for value in medians)
        lines.append(f"{term.name!s:<{width}}{term.kind:<10}{cells}".rstrip())
    return lines


def _wald(fit: AdditiveEstimate, index: int) -> np.ndarray:
    """Wald's estimate of the deviance that a term explains; NaN unless it has full rank."""
    coefficients, spread = (
        np.asarray(rows.term_alone(fit.bases, a, index), float)
        for a in (fit.coefficients, fit.spread)
    )
    rank, edf = fit.bases[index].size - 1, np.asarray(Term(fit, index).edf)
    _, sizes, directions = np.linalg.svd(np.nan_to_num(spread), full_matrices=False)
    with np.errstate(divide="ignore", invalid="ignore"):
        scores = (directions[..., :rank, :] @ coefficients[..., None])[..., 0] / sizes[..., :rank]
    return np.where(edf == rank, (scores**2).sum(axis=-1), np.nan)


def _test(fit: AdditiveEstimate, gain: Array | np.ndarray, df: Array) -> Comparison:
    arrays = jnp.asarray(gain, df.dtype), df, fit.statistics.sigma, fit.n_points, fit.edf
    return _refer(fit.family.known_scale, *arrays)


@functools.partial(jax.jit, static_argnums=0)
def _refer(known_scale: bool, *arrays: Array) -> Comparison:
    """Refer a gain in deviance to its distribution."""

    def kernel(gain: Array, df: Array, sigma: Array, n_points: Array, edf: Array) -> Comparison:
        if known_scale:
            return Comparison(gain, df, gammaincc(df / 2, gain / 2))
        ratio, freedom = gain / sigma**2, n_points - edf
        return Comparison(ratio / df, df, betainc(freedom / 2, df / 2, freedom / (freedom + ratio)))

    return map_series(kernel, *arrays, rank=arrays[0].ndim, dtype=arrays[0].dtype)
