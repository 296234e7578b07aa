"""Find the peaks of thousands of noisy pulses, with the series split over all devices."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import jaxsplines as js

# Simulated devices, for a machine that has no accelerators.
jax.config.update("jax_num_cpu_devices", 4)

series = 1024 * jax.device_count()
rng = np.random.default_rng(0)
x = rng.uniform(0, 1, (series, 200))
centres = rng.uniform(0.3, 0.7, series)
y = np.exp(-50 * (x - centres[:, None]) ** 2) + rng.normal(0, 0.1, x.shape)


@jax.jit
def peak_times(x: jax.Array, y: jax.Array) -> jax.Array:
    fit = js.fit(x, y, js.BSplineBasis(8, domain=(0, 1), placement="uniform"))
    return jnp.argmax(fit(np.linspace(0.1, 0.9, 801)), axis=-1) / 1000 + 0.1


mesh = jax.make_mesh((jax.device_count(),), ("series",))
by_series = NamedSharding(mesh, PartitionSpec("series"))
peaks = peak_times(*jax.device_put((x, y), by_series))

for shard in peaks.addressable_shards:
    rows = shard.index[0]
    error = np.median(np.abs(np.asarray(shard.data) - centres[rows]))
    print(f"{shard.device} fitted {shard.data.size} series; median error of the peak {error:.4f}")
highest = x[np.arange(series), y.argmax(axis=-1)]
print(f"Taking the highest reading instead: {np.median(np.abs(highest - centres)):.4f}")
