"""Recover a known function with a two-layer KAN, on fixed knots and on learned ones."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

from jaxsplines.nn import KANLayer

STEPS = 500
PARTS = [lambda x: np.exp(-((8 * (x - 0.35)) ** 2)), lambda x: np.abs(x + 0.4)]
rng = np.random.default_rng(0)
x, x_test = rng.uniform(-1, 1, (2, 500, 2))
y, y_test = (np.exp(PARTS[0](a[:, 0]) + PARTS[1](a[:, 1]) - 1) for a in (x, x_test))


def squared_error(layers: list[KANLayer], x: np.ndarray, y: np.ndarray) -> jax.Array:
    return jnp.mean((layers[1](layers[0](x))[:, 0] - y) ** 2)


@jax.jit
def train(layers: list[KANLayer]) -> tuple[list[KANLayer], jax.Array]:
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, STEPS), b2=0.95)

    def step(carry: tuple, _: None) -> tuple[tuple, jax.Array]:
        layers, state = carry
        error, grads = jax.value_and_grad(squared_error)(layers, x, y)
        updates, state = optimizer.update(grads, state)
        return (optax.apply_updates(layers, updates), state), jnp.sqrt(error)

    (layers, _), errors = jax.lax.scan(step, (layers, optimizer.init(layers)), length=STEPS)
    return layers, errors


figure, (course, *edges) = plt.subplots(1, 3, figsize=(11, 3.3), layout="constrained")
grid = np.linspace(-1, 1, 401)
for row, name in enumerate(["fixed", "learned"]):
    keys, learn = jax.random.split(jax.random.key(0)), name == "learned"
    layers = [
        KANLayer(2, 1, knots=4, key=keys[0], learn_knots=learn),
        KANLayer(1, 1, knots=4, key=keys[1], domain=(-3, 3)),
    ]
    layers, coarse = train(layers)
    layers, fine = train([layer.refine() for layer in layers])
    print(f"9 {name} knots: test RMSE {np.sqrt(squared_error(layers, x_test, y_test)):.4f}")

    course.semilogy(np.r_[coarse, fine], linewidth=1, label=f"{name} knots")
    for axes, part, curve, knots in zip(
        edges, PARTS, np.asarray(layers[0].spline(grid))[:, 0], layers[0].knots, strict=True
    ):
        # The outer layer can undo any scale and shift, so match those to the truth.
        axes.plot(grid, np.polyval(np.polyfit(curve, part(grid), 1), curve), f"C{row}")
        axes.plot(knots, np.full(9, -0.2 - 0.1 * row), f"C{row}|", markersize=9)

course.set(xlabel="Step", ylabel="Training RMSE", title="4 knots, refined to 9 halfway")
course.legend(frameon=False)
for i, (axes, part) in enumerate(zip(edges, PARTS, strict=True)):
    axes.plot(grid, part(grid), "k:", label="truth")
    axes.set(xlabel=f"x[{i}]", title=f"Edge from input {i}, and its knots")
edges[0].legend(frameon=False)
figure.savefig("kan.png", dpi=100)
print("Saved kan.png")
