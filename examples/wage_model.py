"""Model wage by age, year and education, and test whether year needs a curve."""

from pathlib import Path

import pandas as pd

import jaxsplines as js
from jaxsplines import plot

men = pd.read_csv(Path(__file__).parent / "data" / "wage.csv")
terms = {"age": js.bs(knots=[40, 60]), "year": js.ns(knots=[2006]), "education": js.Factor()}
fit = js.fit_additive(men, "wage", terms)
print(fit.summary())

test = fit.compare(js.fit_additive(men, "wage", terms | {"year": js.Linear()}))
print(f"\nA curve in year against a line: F = {test.statistic:.2f}, p = {test.p_value:.2f}")

axes = plot.terms(fit)
axes[0].set_ylabel("Effect on wage ($1000)")
axes[0].figure.savefig("wage_model.png", dpi=100)
print("Saved wage_model.png")
