"""Count and date the changes of trend in two thousand series."""

import matplotlib.pyplot as plt
import numpy as np

import jaxsplines as js
from jaxsplines import plot

SERIES = 2000
rng = np.random.default_rng(0)
days = np.arange(100.0)
breaks = np.array([30, 70]) + rng.uniform(-12, 12, (SERIES, 2))
happens = rng.random((SERIES, 2)) < 0.6
turns = happens * rng.choice([-1, 1], breaks.shape) * rng.uniform(0.3, 0.6, breaks.shape)
trend = (turns[..., None] * np.maximum(days - breaks[..., None], 0)).sum(axis=1)
y = trend + rng.normal(size=trend.shape)

fit = js.fit_adaptive(days, y, degree=1, max_knots=3, rounds=1)
right = np.asarray(fit.n_knots) == happens.sum(axis=1)
true, found = breaks[right][happens[right]], fit.knots[right]
found = found[~np.isnan(found)]
print(f"{right.mean():.1%} of {SERIES} series got their true number of changes.")
print(f"The median error of a date is {np.median(np.abs(found - true)):.2f} days.")

figure, (examples, errors) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
for i in range(4):
    plot.curve(fit[i], examples, level=None)
examples.set(title="Four series", xlabel="Day")
errors.plot(true, found, ".", markersize=2, alpha=0.4)
errors.set(title="Every change", xlabel="True day", ylabel="Estimated day")
figure.savefig("change_points.png", dpi=90)
print("Saved change_points.png")
