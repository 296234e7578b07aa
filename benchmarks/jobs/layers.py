"""A training step of a KAN layer, against the same layer with a dense Cox-de Boor design."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from benchmarks.gpu_baselines import dense_design
from benchmarks.job import Case, Job, Peer, assert_agree
from jaxsplines.nn import KANLayer

WIDTH, BATCH = 64, 1024


def _step(apply: Callable[..., Array], layer: KANLayer, hidden: bool) -> Callable[[], Any]:
    """One step of Adam. A `hidden` layer also passes a gradient back to its input."""
    rng = np.random.default_rng(0)
    x, y = jnp.asarray(rng.uniform(-0.999, 0.999, (2, BATCH, WIDTH)))
    optimizer = optax.adam(1e-3)

    @jax.jit
    def step(layer: KANLayer, state: Any, x: Array, y: Array) -> Any:
        def loss(layer: KANLayer, x: Array) -> Array:
            return jnp.mean((apply(layer, x) - y) ** 2)

        grads = jax.grad(loss, (0, 1) if hidden else (0,))(layer, x)
        updates, state = optimizer.update(grads[0], state)
        return grads, optax.apply_updates(layer, updates), state

    return functools.partial(step, layer, optimizer.init(layer), x, y)


def _dense(layer: KANLayer, x: Array) -> Array:
    design = dense_design(layer.grid.knot_vector(x.dtype)[0], 3, x, jnp.where)
    product = functools.partial(jnp.einsum, precision="highest")
    return product("mip,ipo->mo", design, layer.coefficients) + product(
        "mi,io->mo", x, layer.weights
    )


def _agree(ours: Any, theirs: Any) -> None:
    for mine, other in zip(jax.tree.leaves(ours[0]), jax.tree.leaves(theirs[0]), strict=True):
        assert_agree(mine, other)


def training_step(knots: int, hidden: bool) -> Case:
    layer = KANLayer(WIDTH, WIDTH, knots, key=jax.random.key(0))
    rng = np.random.default_rng(1)
    layer = jax.tree.map(lambda a: a + rng.normal(0, 0.01, a.shape), layer)
    dense = Peer("dense Cox-de Boor", lambda: _step(_dense, layer, hidden), _agree)
    return Case(_step(KANLayer.__call__, layer, hidden), [dense])


JOBS = [
    Job(
        f"`KANLayer` step, 64 to 64, batch 1024, {knots} knots, {place} layer",
        functools.partial(training_step, knots, place == "hidden"),
    )
    for knots in (8, 64)
    for place in ("first", "hidden")
]
