"""Train a network through a smoother, so that it learns which readings to trust.

Sensors report at irregular times, and their noise depends on the temperature in a way that
nobody has measured. A network maps temperature to the weights of `js.smooth`. Its only
teacher is how well the smoothed curves predict readings that were held out.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxsplines as js

SERIES, POINTS, STEPS = 48, 80, 100
BASIS = js.BSplineBasis(12, domain=(0, 1), placement="uniform")
GRID = np.linspace(0, 1, POINTS)
rng = np.random.default_rng(0)


def noise_level(temperature: np.ndarray) -> np.ndarray:
    return 0.08 + 1.2 * temperature**4 * np.where(temperature > 0, 1, 0.4)


def simulate() -> tuple[np.ndarray, ...]:
    """Times, readings and temperatures, with NaN after each series' end; and the true curves."""
    t, temperature = rng.uniform(0, 1, (SERIES, POINTS)), rng.uniform(-1, 1, (SERIES, POINTS))
    rate, phase = rng.uniform(6, 12, (SERIES, 1)), rng.uniform(0, 2 * np.pi, (SERIES, 1))
    y = np.sin(rate * t + phase) + rng.normal(0, noise_level(temperature))
    y[np.arange(POINTS) >= rng.integers(50, POINTS, (SERIES, 1))] = np.nan
    return t, y, temperature, np.sin(rate * GRID + phase)


def trust(params: dict, temperature: jax.Array) -> jax.Array:
    hidden = jnp.tanh(temperature[..., None] * params["slopes"] + params["shifts"])
    return jnp.exp(hidden @ params["readout"])


@jax.jit
def denoise(
    params: dict, t: jax.Array, y: jax.Array, temperature: jax.Array, at: jax.Array
) -> jax.Array:
    weights, lam = trust(params, temperature), jnp.exp(params["log_lam"])
    return js.smooth(t, y, BASIS, weights=weights, lam=lam)(at)


@jax.jit
def train(params: dict, t: jax.Array, y: jax.Array, temperature: jax.Array) -> dict:
    def loss(params: dict, key: jax.Array) -> jax.Array:
        held_out = jax.random.bernoulli(key, 0.2, y.shape) & ~jnp.isnan(y)
        predicted = denoise(params, t, jnp.where(held_out, jnp.nan, y), temperature, t)
        return jnp.abs(predicted - jnp.nan_to_num(y)).mean(where=held_out)

    def step(carry: tuple, key: jax.Array) -> tuple[tuple, None]:
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params, key), state)
        return (optax.apply_updates(params, updates), state), None

    optimizer = optax.adam(optax.cosine_decay_schedule(0.1, STEPS))
    keys = jax.random.split(jax.random.key(0), STEPS)
    return jax.lax.scan(step, (params, optimizer.init(params)), keys)[0][0]


slopes, shifts = rng.normal(0, 1.5, (2, 16))
start = {"slopes": slopes, "shifts": shifts, "readout": np.zeros(16), "log_lam": np.array(-8.0)}
t, y, temperature, _ = simulate()
t_new, y_new, temperature_new, truth = simulate()

figure, (weighting, example) = plt.subplots(1, 2, figsize=(10, 3.5), layout="constrained")
for name, sees in [("learned lam only", 0), ("learned lam and weights", 1)]:
    params = train(start, t, y, sees * temperature)
    curves = denoise(params, t_new, y_new, sees * temperature_new, GRID)
    print(f"RMSE on new series, {name}: {np.sqrt(np.mean((curves - truth) ** 2)):.3f}")
    example.plot(GRID, curves[0], label=name)

degrees = np.linspace(-1, 1, 101)
learned, ideal = trust(params, degrees), noise_level(degrees) ** -2
weighting.semilogy(degrees, learned / learned.max(), "C1", label="learned")
weighting.semilogy(degrees, ideal / ideal.max(), "k:", label="1 / true variance")
weighting.set(xlabel="Temperature", ylabel="Relative weight", title="What the network learned")
weighting.legend(frameon=False)
sizes = trust(params, temperature_new[0]) / learned.max()
example.scatter(t_new[0], y_new[0], 2 + 25 * sizes, "0.5", linewidths=0)
example.plot(GRID, truth[0], "k:", label="truth")
example.set(xlabel="Time", title="A new series; larger points are trusted more")
example.legend(frameon=False, fontsize="small")
figure.savefig("smoothing_layer.png", dpi=100)
print("Saved smoothing_layer.png")
