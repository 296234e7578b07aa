"""Fit the fertility rate of 219 countries in one call, gaps and empty rows included."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import jaxsplines as js

table = pd.read_csv(Path(__file__).parent / "data" / "fertility.csv", index_col="country")
rates = table.drop(columns="code")
years = rates.columns.astype(int)

# One warning counts the countries that have no data or long gaps.
fit = js.fit(years, rates, js.NaturalBasis(8))
print(fit.summary())

grid = np.linspace(1960, 2011, 205)
slopes = pd.DataFrame(fit(grid, derivative=1), index=rates.index, columns=grid)
slopes = slopes[rates.count(axis=1) >= 50]
falls = pd.DataFrame({"year": slopes.idxmin(axis=1).round(), "per decade": 10 * slopes.min(axis=1)})
print("\nSteepest falls in births per woman:")
print(falls.nsmallest(5, "per decade").to_string(float_format="{:.5g}".format))

curves = np.asarray(fit(grid))
lower, upper = np.asarray(fit.interval(grid))
figure, (everyone, chosen) = plt.subplots(
    1, 2, figsize=(10, 3.8), sharey=True, layout="constrained"
)
complete = (rates.count(axis=1) >= 50).to_numpy()
everyone.plot(grid, curves[complete].T, color="0.3", linewidth=0.4, alpha=0.4)
everyone.set(title=f"{complete.sum()} countries with 50 years of data", ylabel="Births per woman")
for country in ["Niger", "Iran, Islamic Rep.", "China", "Singapore", "Luxembourg"]:
    i = rates.index.get_loc(country)
    (line,) = chosen.plot(grid, curves[i], label=country)
    chosen.fill_between(grid, lower[i], upper[i], color=line.get_color(), alpha=0.25, linewidth=0)
    chosen.plot(years, rates.loc[country], ".", color=line.get_color(), markersize=3)
chosen.set(title="Data, fits and 95% bands")
chosen.legend(frameon=False, fontsize="small", loc="center right")
figure.savefig("fertility.png", dpi=110)
print("\nSaved fertility.png")
