"""Keep optimisers away from the knots and the origin of a spline, a basis or a fit.

Those must be leaves, so that `vmap` and `scan` can batch them and new values do not compile. But an
optimiser updates every leaf, and weight decay moves even one whose gradient is zero. No derivative
in an origin means anything, so a tangent there shows that the whole object is being differentiated.
"""

from typing import Literal

from jax.interpreters.ad import Zero

from jaxsplines._data.arrays import is_traced

_REMEDIES = {
    "Spline": (
        "Train its coefficients alone: "
        "`jax.grad(lambda c: loss(spline.with_coefficients(c)))(spline.coefficients)`. "
        "In an Equinox module, keep the coefficients in one field and `spline.with_coefficients` "
        "in another. To hold a spline fixed, close over it: `lambda x: spline(x)`."
    ),
    "basis or Fit": (
        "Close over it, and train coefficients alone: "
        "`jax.grad(lambda c: loss(basis(x) @ c))(coefficients)`, or "
        "`fit.spline.with_coefficients(c)`. In an Equinox module, keep `lambda x: basis(x)`."
    ),
}


def refuse_whole_gradient(axis: object, kind: Literal["Spline", "basis or Fit"]) -> None:
    """Raise if JAX is differentiating in the origin. `axis` may be any tree's placeholder."""
    origin = getattr(axis, "origin", None)
    if is_traced(origin) and not isinstance(getattr(origin, "tangent", None), Zero | None):
        raise TypeError(
            f"A {kind} cannot be differentiated as a whole: an optimiser would move its knots and "
            f"its origin. {_REMEDIES[kind]} For a gradient in knots, pass them to its constructor "
            "inside the loss."
        )
