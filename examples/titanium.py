"""Place five knots on de Boor's titanium data, by descent alone and with the search."""

from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

import jaxsplines as js
from jaxsplines import plot

x, y = pd.read_csv(Path(__file__).parent / "data" / "titanium.csv").to_numpy().T
basis = js.BSplineBasis(5, placement="uniform")

figure, axes = plt.subplots(2, 2, figsize=(10, 5.5), sharex=True, layout="constrained")
for (paths, curve), search in zip(axes.T, (False, True), strict=True):
    fit = js.fit_free_knots(x, y, basis, search=search, history=True)
    title = f"{'With the search' if search else 'Descent alone'}: RSS {fit.rss:.4g}"
    print(f"{title}, from {fit.history.rss[0]:.4g}; knots {fit.knots.round(1)}")
    plot.knot_paths(fit, paths).set_title(title)
    plot.curve(fit, curve, level=None).set_xlabel("Temperature")
figure.savefig("titanium.png", dpi=90)
print("Saved titanium.png")
