"""A polynomial of degree 15 against a natural spline with as many parameters."""

from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

import jaxsplines as js
from jaxsplines import plot

men = pd.read_csv(Path(__file__).parent / "data" / "wage.csv")
bases = {"Polynomial of degree 15": js.BSplineBasis(0, 15), "Natural spline, 15 df": js.ns(df=15)}

figure, axes = plt.subplots(1, 2, figsize=(10, 3.6), sharey=True, layout="constrained")
for ax, (name, basis) in zip(axes, bases.items(), strict=True):
    fit = js.fit(men.age, men.wage, basis)
    print(f"{name}: leave-one-out error {fit.loocv:.0f}, SE at age 79 {fit.standard_error(79):.1f}")
    plot.curve(fit, ax).set(title=name, xlabel="Age", ylim=(0, 200))
axes[0].set_ylabel("Wage ($1000)")
figure.savefig("polynomial.png", dpi=90)
print("Saved polynomial.png")
