"""Monotone growth curves for a thousand children, each measured a few times with error."""

import matplotlib.pyplot as plt
import numpy as np

import jaxsplines as js

CHILDREN, VISITS = 1000, 30
rng = np.random.default_rng(0)
spurt, adult = rng.normal(13, 1, (CHILDREN, 1)), rng.normal(172, 8, (CHILDREN, 1))


def true_height(age: np.ndarray) -> np.ndarray:
    """A simulated child: slow growth that fades, and a spurt at puberty."""
    return adult - 100 * np.logaddexp(0, (spurt - age) / 1.5) / 13 - 12 / (1 + np.exp(age - spurt))


ages = np.linspace(6, 24, VISITS) + rng.uniform(-0.25, 0.25, (CHILDREN, VISITS))
heights = true_height(ages) + rng.normal(0, 1.5, ages.shape)

basis = js.NaturalBasis(8)
fits = {
    "unconstrained": js.fit(ages, heights, basis),
    "increasing": js.fit(ages, heights, basis, constraint="increasing"),
}
grid = np.linspace(6.5, 23.5, 200)
figure, (size, speed) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
for (name, fit), colour in zip(fits.items(), ["tab:orange", "tab:blue"], strict=True):
    curves, slopes = np.asarray(fit(grid)), np.asarray(fit(grid, derivative=1))
    error = np.sqrt(np.mean((curves - true_height(grid)) ** 2))
    shrinking = np.count_nonzero(slopes.min(axis=1) < -1e-3)
    print(f"{name:>13}: {shrinking:4d} children shrink at some age; the error is {error:.2f} cm")
    size.plot(grid, curves[0], color=colour, label=name)
    speed.plot(grid, slopes[:20].T, color=colour, linewidth=0.7, alpha=0.7)

size.plot(ages[0], heights[0], ".", color="0.3")
size.set(title="One child", xlabel="Age (years)", ylabel="Height (cm)")
size.legend(frameon=False)
speed.axhline(0, color="0.3", linewidth=0.8)
speed.set(title="Twenty children", xlabel="Age (years)", ylabel="Growth (cm a year)")
figure.savefig("growth_curves.png", dpi=90)
print("Saved growth_curves.png")
