"""Tests of an additive model's terms, and its summary as text."""

import functools
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import betainc, gammaincc

from jaxsplines._backend.series_map import map_series
from jaxsplines._data.arrays import is_traced
from jaxsplines._results.summary import flag_lines, quantiles, statistics_lines

if TYPE_CHECKING:
    from jaxsplines._additive.result import AdditiveFit, Term

# A larger model's deviance may exceed a nested one's by this share, through rounding.
_ROUNDING = 1e-5


class Comparison(NamedTuple):
    """A test between nested models, for each response; NaN where there is none to make."""

    statistic: Array
    """F for Gaussian errors; otherwise the fall in deviance, which is chi-squared."""
    df: Array
    """The difference in rank."""
    p_value: Array


def compare(larger: "AdditiveFit", smaller: "AdditiveFit") -> Comparison:
    """`AdditiveFit.compare`."""
    if type(smaller) is not type(larger):
        raise TypeError(f"compare needs another result of fit_additive, got {smaller!r}.")
    if any(lam is not None for lam in (*larger._lams, *smaller._lams)):
        raise ValueError("The test holds for unpenalised models only. Compare aic or gcv instead.")
    if (larger.family, larger.batch_shape) != (smaller.family, smaller.batch_shape):
        raise ValueError(
            f"Nested models share their family and responses, but these are {larger.family} of "
            f"shape {larger.batch_shape} and {smaller.family} of shape {smaller.batch_shape}."
        )
    if extra := [name for name in smaller.terms if name not in larger.terms]:
        raise ValueError(f"The models are not nested: only the smaller has the term {extra[0]!r}.")
    same_rows = larger.n_points == smaller.n_points
    if not is_traced(same_rows) and not same_rows.all():
        raise ValueError(
            "The models were fitted to different numbers of rows. Leave the rows with a "
            "missing value in the larger model's columns out of both."
        )
    df, gain = larger.edf - smaller.edf, smaller.deviance - larger.deviance
    nested = same_rows & (df > 0) & (gain >= -_ROUNDING * smaller.deviance)
    if not is_traced(nested) and not nested.any():
        raise ValueError(
            "The models are not nested: call compare on the one of higher rank, which must "
            "fit at least as closely."
        )
    return _test(larger, jnp.where(nested, jnp.maximum(gain, 0), jnp.nan), df)


def summarise(fit: "AdditiveFit") -> str:
    """The statistics, then a row for each term; for a batch, of medians."""
    lines = statistics_lines(fit, "model of additive terms", ("edf",))
    width = 2 + max(len(str(name)) for name in ("term (median)", *fit.terms))
    heading = "term (median)" if fit.batch_shape else "term"
    titles = ("edf", "lam", "F" if fit.family == "gaussian" else "chi-squared", "p")
    lines += ["", f"{heading:<{width}}{'kind':<10}" + "".join(f"{title:>12}" for title in titles)]
    for name, term in fit.terms.items():
        if name in fit.lam:
            values = [term.edf, term.lam, np.nan, np.nan]
        else:
            test = _test(fit, _wald(fit, term), term.edf)
            values = [term.edf, np.nan, test.statistic, test.p_value]
        medians = [quantiles(np.asarray(value, np.float64).ravel(), [0.5])[0] for value in values]
        cells = "".join(" " * 12 if np.isnan(value) else f"{value:>12.5g}" for value in medians)
        lines.append(f"{name!s:<{width}}{term.kind:<10}{cells}".rstrip())
    return "\n".join(lines + flag_lines(fit))


def _wald(fit: "AdditiveFit", term: "Term") -> np.ndarray:
    """Wald's estimate of the deviance that the term explains; NaN unless it has full rank."""
    coefficients, spread = (
        np.asarray(term._own(a), float) for a in (fit._coefficients, fit._spread)
    )
    rank = term._basis.size - 1
    _, sizes, directions = np.linalg.svd(np.nan_to_num(spread), full_matrices=False)
    with np.errstate(divide="ignore", invalid="ignore"):
        scores = (directions[..., :rank, :] @ coefficients[..., None])[..., 0] / sizes[..., :rank]
    return np.where(np.asarray(term.edf) == rank, (scores**2).sum(axis=-1), np.nan)


def _test(fit: "AdditiveFit", gain: Array | np.ndarray, df: Array) -> Comparison:
    known_scale = fit.family != "gaussian"
    return _refer(known_scale, jnp.asarray(gain, df.dtype), df, fit.sigma, fit.n_points, fit.edf)


@functools.partial(jax.jit, static_argnums=0)
def _refer(known_scale: bool, *arrays: Array) -> Comparison:
    """Refer a gain in deviance to its distribution."""

    def kernel(gain: Array, df: Array, sigma: Array, n_points: Array, edf: Array) -> Comparison:
        if known_scale:
            return Comparison(gain, df, gammaincc(df / 2, gain / 2))
        ratio, freedom = gain / sigma**2, n_points - edf
        return Comparison(ratio / df, df, betainc(freedom / 2, df / 2, freedom / (freedom + ratio)))

    return map_series(kernel, *arrays, rank=arrays[0].ndim, dtype=arrays[0].dtype)
