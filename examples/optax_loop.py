"""Move knots with your own Optax loop. It finds the nearest minimum, so the start matters."""

from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pandas as pd

import jaxsplines as js

x, y = pd.read_csv(Path(__file__).parent / "data" / "titanium.csv").to_numpy().T
DOMAIN, STEPS = (x.min(), x.max()), 300
optimizer = optax.adam(optax.cosine_decay_schedule(0.1, STEPS))


def loss(params: jax.Array) -> tuple[jax.Array, jax.Array]:
    basis = js.BSplineBasis(js.ordered_knots(params, DOMAIN), domain=DOMAIN)
    rss = js.knot_loss(x, y, basis)
    return jnp.log(rss).sum(), rss


def step(carry: tuple, _: None) -> tuple[tuple, jax.Array]:
    params, state = carry
    gradient, rss = jax.grad(loss, has_aux=True)(params)
    updates, state = optimizer.update(gradient, state)
    return (optax.apply_updates(params, updates), state), rss


# Each row is a start. They descend side by side, as a batch.
starts = jnp.asarray(np.random.default_rng(0).normal(size=(20, 5)))
(params, _), course = jax.lax.scan(step, (starts, optimizer.init(starts)), length=STEPS)
best = course[-1].argmin()
print(f"RSS after {STEPS} steps: median {np.median(course[-1]):.4g}, best {course[-1, best]:.4g}")
print(f"The best knots: {js.ordered_knots(params[best], DOMAIN).round()}")

figure, axes = plt.subplots(figsize=(6, 3.8), layout="constrained")
axes.semilogy(course, color="C0", linewidth=0.8, alpha=0.6)
axes.set(title="Adam from 20 random starts", xlabel="Step", ylabel="RSS")
figure.savefig("optax_loop.png", dpi=90)
print("Saved optax_loop.png")
