"""Find the peak of an outbreak in two thousand districts, from weekly counts of cases."""

import matplotlib.pyplot as plt
import numpy as np

import jaxsplines as js
from jaxsplines import plot

DISTRICTS = 2000
rng = np.random.default_rng(0)
weeks, peaks = np.arange(52.0), rng.uniform(15, 35, (DISTRICTS, 1))
size = np.exp(rng.uniform(1, 4, (DISTRICTS, 1)))
cases = rng.poisson(size * (0.2 + np.exp(-(((weeks - peaks) / 7) ** 2))))

fit = js.smooth(weeks, cases, js.NaturalBasis(10), family="poisson")
grid = np.linspace(0, 51, 511)
errors = {
    "the top of the curve": grid[np.argmax(fit(grid), axis=1)] - peaks[:, 0],
    "the highest count": weeks[cases.argmax(axis=1)] - peaks[:, 0],
}

figure, (*panels, spread) = plt.subplots(1, 4, figsize=(11, 3), layout="constrained")
shown = np.argsort(size[:, 0])[[100, 1000, 1900]]
plot.panels(fit[shown], ["A small district", "A medium one", "A large one"], panels, knots=False)
panels[0].set(xlabel="Week", ylabel="Cases")
for name, error in errors.items():
    print(f"Median error of the peak, from {name}: {np.median(np.abs(error)):.2f} weeks")
    spread.hist(error, np.linspace(-8, 8, 41), histtype="step", label=name)
spread.set(xlabel="Error of the peak (weeks)", ylabel="Districts")
spread.legend(frameon=False, fontsize="x-small", loc="upper left")
figure.savefig("counts.png", dpi=90)
print("Saved counts.png")
