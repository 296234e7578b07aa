"""The estimators of `jaxsplines.sklearn`."""

from typing import Self

import jax
import numpy as np
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    MultiOutputMixin,
    RegressorMixin,
    TransformerMixin,
)
from sklearn.utils import Tags, _safe_indexing
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    validate_data,
)

from jaxsplines._data.arrays import AnyArray, ArrayInput, as_array
from jaxsplines._data.columns import Columns
from jaxsplines._data.report import postponed_reports, report
from jaxsplines._fit.fit import fit
from jaxsplines._free_knots.free_knots import fit_free_knots
from jaxsplines._io.precision import for_current_mode
from jaxsplines._io.row_counts import MOST_ADDED_ROWS, are_counts, placed_by_counts
from jaxsplines._results.fit import Fit
from jaxsplines._smooth.smooth import smooth
from jaxsplines._solve.criteria import Criterion
from jaxsplines._splines.basis import Basis, require_basis

_FLOATS = (np.float64, np.float32)
_SHORTEST_PADDING = 256


class SplineFeatures(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Replace each row, which is one series, by the coefficients of its fitted spline.

    NaN is a gap. `fit` fixes the knots, so a coefficient means the same for every row.

    Args:
        basis: The spline space.
        x: Where the columns were sampled, as numbers or dates. By default 0, 1, 2 and so on.
        lam: The weight of a penalty on curvature, or the criterion that chooses it for each
            row: `"reml"`, `"gcv"` or `"loocv"`. By default there is no penalty.
        free_knots: Whether `fit` moves the knots to minimise the training rows' total RSS.

    Attributes:
        basis_: The placed basis.
        x_: The positions of the columns.

    Example:
        >>> import jaxsplines as js
        >>> rows = [[0, 1, 2, 1, 0], [4, 3, np.nan, 1, 0]]
        >>> features = SplineFeatures(js.BSplineBasis(1, degree=1)).fit(rows)
        >>> features.inverse_transform(features.transform(rows))[1, :4].round(6).tolist()
        [4.0, 3.0, 2.0, 1.0]
    """

    def __init__(
        self,
        basis: Basis,
        *,
        x: ArrayInput | None = None,
        lam: float | Criterion | None = None,
        free_knots: bool = False,
    ) -> None:
        self.basis, self.x, self.lam, self.free_knots = basis, x, lam, free_knots

    def fit(self, X: Columns, y: object = None) -> Self:
        """Fix the knots for `(series, n)` rows. y is ignored."""
        _check_settings(self.basis, self.lam)
        X = validate_data(
            self, X, dtype=np.float64, ensure_all_finite="allow-nan", ensure_min_features=2
        )
        x = _positions(range(X.shape[1]) if self.x is None else self.x, "x")
        if x.shape != X.shape[1:]:
            raise ValueError(
                f"x has shape {x.shape}, but needs one position for each of X's "
                f"{X.shape[1]} columns."
            )
        with jax.enable_x64(True):
            if self.free_knots:
                basis = fit_free_knots(x, X, self.basis, shared=True).basis
            else:
                basis = self.basis.place(x)
            if self.lam is not None:
                basis = basis.with_linear_tails()
            self.basis_, self.x_ = jax.device_get(basis), x
        self._n_features_out = basis.size
        return self

    def transform(self, X: Columns) -> np.ndarray:
        """The `(series, basis_.size)` coefficients; NaN for a row that cannot be fitted."""
        check_is_fitted(self)
        X = validate_data(self, X, dtype=_FLOATS, ensure_all_finite="allow-nan", reset=False)
        # The report must count only the rows that are not padding.
        with jax.enable_x64(True), postponed_reports():
            result = _fit(self.x_, _padded(X, 0), self.basis_, None, self.lam)
            coefficients = np.asarray(result.coefficients)[: len(X)]
        report(jax.device_put(np.asarray(result.status)[: len(X)]), " among the rows of X")
        return coefficients.astype(X.dtype)

    def inverse_transform(self, X: Columns) -> np.ndarray:
        """The `(series, n)` smooth rows that have these coefficients."""
        check_is_fitted(self)
        X = check_array(X, dtype=_FLOATS, ensure_all_finite="allow-nan")
        if X.shape[1] != self.basis_.size:
            raise ValueError(
                f"X has {X.shape[1]} columns, but the basis has {self.basis_.size} coefficients."
            )
        with jax.enable_x64(True):
            return (X @ np.asarray(self.basis_(self.x_)).T).astype(X.dtype)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class SplineRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Predict y, or several columns of it, by a spline in one predictor.

    The predictor may hold dates. Rows where it is missing are left out, and predicted as NaN.

    Args:
        basis: The spline space. Without one, the cubic smoothing spline.
        lam: The weight of a penalty on curvature, or the criterion that chooses it: `"reml"`,
            `"gcv"` or `"loocv"`. By default, no penalty in a basis and `"reml"` without one.
        free_knots: Whether to move the knots to minimise the RSS.
        column: The predictor's position or name, if X has several columns.

    Example:
        >>> import jaxsplines as js
        >>> model = SplineRegressor(js.BSplineBasis([2], degree=1))
        >>> model.fit([[0], [1], [2], [3], [4]], [0, 1, 2, 1, 0]).predict([[2.5]]).round(6).tolist()
        [1.5]
    """

    def __init__(
        self,
        basis: Basis | None = None,
        *,
        lam: float | Criterion | None = None,
        free_knots: bool = False,
        column: int | str | None = None,
    ) -> None:
        self.basis, self.lam, self.free_knots, self.column = basis, lam, free_knots, column

    def fit(self, X: Columns, y: AnyArray, sample_weight: ArrayInput | None = None) -> Self:
        """Fit `(n,)` or `(n, outputs)` responses. A whole `sample_weight` repeats its row."""
        _check_settings(self.basis, self.lam, needs_basis=self.free_knots)
        validate_data(self, X, y, skip_check_array=True)
        x = self._predictor(X, least=2)
        y = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y", estimator=self)
        weights = None if sample_weight is None else _weights(sample_weight, x)
        check_consistent_length(x, y)
        if weights is not None and self._repeats_rows(weights):
            x, y = (np.repeat(array, weights.astype(int), axis=0) for array in (x, y))
            weights = None
        x, y, basis = _padded(x, None), _padded(y, None).T, self.basis
        with jax.enable_x64(True):
            if weights is not None:
                weights = _padded(weights, 0)
                basis = None if basis is None else placed_by_counts(basis, x, weights)
            if self.free_knots:
                assert basis is not None
                result = fit_free_knots(x, y, basis, weights=weights)
                basis = result.basis
            if self.lam is not None or not self.free_knots:
                result = _fit(x, y, basis, weights, self.lam)
            # With x64 off, JAX would narrow its own arrays when they are unpickled.
            self._fit = jax.device_get(result)
        return self

    @property
    def fit_(self) -> Fit:
        """The compact `Fit`, for its knots, statistics and bands, in JAX's current precision."""
        check_is_fitted(self)
        with jax.enable_x64(True):
            result = jax.device_put(self._fit).compact()
        return for_current_mode(result)

    def predict(self, X: Columns) -> np.ndarray:
        """The curve at the predictor, `(n,)` or `(n, outputs)`."""
        check_is_fitted(self)
        x = self._predictor(X, least=1)
        validate_data(self, X, skip_check_array=True, reset=False)
        with jax.enable_x64(True):
            return np.array(jax.device_put(self._fit)(_padded(x, None))).T[: len(x)]

    def __sklearn_is_fitted__(self) -> bool:
        return "_fit" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.regressor_tags.poor_score = True  # The checks' signal is spread over ten columns.
        return tags

    def _repeats_rows(self, weights: np.ndarray) -> bool:
        """Whether a search needs the rows themselves, where a sum of squares needs only weights."""
        chooses_lam = isinstance(self.lam, str) or (self.lam is None and self.basis is None)
        if not (chooses_lam or self.free_knots) or not are_counts(weights):
            return False
        too_many = weights.sum() - len(weights) > MOST_ADDED_ROWS
        if too_many and chooses_lam:
            raise ValueError(
                f"Whole sample weights repeat their rows, and {weights.sum():.0f} rows are too "
                "many to choose lam on. Give lam as a number or, if the weights are precisions, "
                "divide them by their sum."
            )
        return not too_many

    def _predictor(self, X: Columns, least: int) -> np.ndarray:
        options = {"dtype": None, "ensure_all_finite": False, "ensure_min_samples": least}
        # A table's other columns may be of any kind.
        X = X if hasattr(X, "columns") else check_array(X, **options, estimator=self)
        if self.column is None and X.shape[1] != 1:
            raise ValueError(
                f"SplineRegressor fits one predictor, but X has {X.shape[1]} columns. "
                "Pass column= to choose one, or use js.fit_additive for several."
            )
        return _positions(_safe_indexing(X, self.column or 0, axis=1), "X")


def _positions(values: ArrayInput, name: str) -> np.ndarray:
    """A copy as dates, or else as float64, which sets the precision of the fit."""
    x = np.array(as_array(values, name, dates=True), subok=True)
    return x if x.dtype.kind == "M" else x.astype(np.float64)


def _check_settings(basis: Basis | None, lam: AnyArray, needs_basis: bool = True) -> None:
    if needs_basis or basis is not None:
        require_basis(basis)
    if basis is not None and basis.batch_shape:
        raise ValueError("basis must have one domain and one set of knots, not one per series.")
    if np.ndim(lam):
        raise ValueError(f"lam must be one number or the name of a criterion, got {lam!r}.")


def _weights(sample_weight: ArrayInput, x: np.ndarray) -> np.ndarray:
    weights = check_array(sample_weight, ensure_2d=False, input_name="sample_weight")
    if weights.shape != x.shape:
        raise ValueError(f"sample_weight has shape {weights.shape}, but needs shape {x.shape}.")
    return weights.astype(np.float64)


def _padded(array: np.ndarray, fill: float | None) -> np.ndarray:
    """Add rows up to a round number, so that the folds of a search share one compilation."""
    step = max(_SHORTEST_PADDING, 1 << max(len(array).bit_length() - 3, 0))
    padding = np.full((-len(array) % step, *array.shape[1:]), np.array(fill).astype(array.dtype))
    return np.concatenate([array, padding]) if len(padding) else array


def _fit(
    x: AnyArray, y: AnyArray, basis: Basis | None, weights: AnyArray, lam: float | Criterion | None
) -> Fit:
    if isinstance(lam, str):
        return smooth(x, y, basis, weights=weights, criterion=lam)
    if lam is None and basis is not None:
        return fit(x, y, basis, weights=weights)
    return smooth(x, y, basis, weights=weights, lam=lam)
