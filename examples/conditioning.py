"""Truncated powers and B-splines span one space, but only B-splines are fit to compute with."""

import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxsplines as js
from jaxsplines import plot

# The condition numbers go far beyond what a float32 matrix could show.
jax.config.update("jax_enable_x64", True)
x, counts = np.linspace(0, 1, 1000), [1, 4, 16, 64]
kinds = {"Truncated powers": js.TruncatedPowerBasis, "B-splines": js.BSplineBasis}

figure, (*functions, growth) = plt.subplots(1, 3, figsize=(11, 3.3), layout="constrained")
for axes, (name, kind) in zip(functions, kinds.items(), strict=True):
    bases = [kind(count, domain=(0, 1), placement="uniform") for count in counts]
    conditions = [np.linalg.cond(basis(x)) for basis in bases]
    print(f"{name}, with {counts} knots: {', '.join(f'{c:.2g}' for c in conditions)}")
    plot.basis(bases[1], axes).set_title(name)
    growth.loglog(counts, conditions, "o-", label=name)
growth.set(title="Condition number of the design", xlabel="Knots")
growth.legend(frameon=False)
figure.savefig("conditioning.png", dpi=90)
print("Saved conditioning.png")
