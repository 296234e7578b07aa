"""Choose the degrees of freedom for wage against age, with the one-standard-error rule."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import jaxsplines as js
from jaxsplines import plot

men = pd.read_csv(Path(__file__).parent / "data" / "wage.csv")
dfs = np.arange(1, 11)
candidates = [js.ns(df=df) for df in dfs]

chosen = js.select(men.age, men.wage, candidates, folds=np.arange(len(men)) % 10, one_se=True)
scores, errors = np.asarray(chosen.scores), np.asarray(chosen.standard_errors)
lowest, simplest = scores.argmin(), int(chosen.best)
table = pd.DataFrame({"df": dfs, "error": scores, "se": errors})
print(table.to_string(index=False, float_format="{:.1f}".format))
print(f"Lowest error: df = {dfs[lowest]}. Simplest within one standard error: df = {dfs[simplest]}")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
plot.scores(chosen, left, labels=dfs).set_xlabel("Degrees of freedom")

ages = np.linspace(18, 80, 200)
means = men.groupby("age").wage.mean()
right.plot(means.index, means, ".", color="0.6", label="mean at each age")
fits = {
    "lowest error": (lowest, js.fit(men.age, men.wage, candidates[lowest])),
    "one-SE rule": (simplest, chosen.fit),
}
for name, (index, fit) in fits.items():
    right.plot(ages, fit(ages), label=f"{name}, df = {dfs[index]}")
right.set(xlabel="Age", ylabel="Wage ($1000)")
right.legend(frameon=False)
figure.savefig("wage_selection.png", dpi=100)
print("Saved wage_selection.png")
