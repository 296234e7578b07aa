"""Classify hand trajectories from spline coefficients, against PCA of the same width."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

import jaxsplines as js
from jaxsplines.sklearn import SplineFeatures

table = pd.read_csv(Path(__file__).parent / "data" / "gunpoint.csv")
train, labels = (table.split == "train").to_numpy(), table.label.to_numpy()
whole = table.drop(columns=["split", "label"]).to_numpy()
gappy = np.where(np.random.default_rng(0).random(whole.shape) < 0.3, np.nan, whole)


def accuracy(rows: np.ndarray, reduction: object) -> float:
    model = make_pipeline(reduction, SVC(C=10))
    return model.fit(rows[train], labels[train]).score(rows[~train], labels[~train])


scores = {}
for width in (8, 12, 20):
    splines = SplineFeatures(js.BSplineBasis(width - 4))
    for name, rows in {"complete": whole, "30% missing": gappy}.items():
        filled = pd.DataFrame(rows).interpolate(axis=1, limit_direction="both").to_numpy()
        scores[name, width] = {
            "splines": accuracy(rows, splines),
            "PCA": accuracy(filled, PCA(width, svd_solver="full")),
        }
print("Accuracy on the 150 test series, after training on 50. For PCA, gaps are interpolated.")
print(pd.DataFrame(scores).rename_axis(columns=["series", "width"]).round(3).T.sort_index())

smooth = splines.inverse_transform(splines.transform(gappy[train]))
figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
for ax, label, title in zip(axes, (1, 2), ("Drawing a gun", "Pointing a finger"), strict=True):
    ax.plot(smooth[labels[train] == label].T, color=f"C{label - 1}", linewidth=0.8, alpha=0.6)
    ax.set(title=title, xlabel="Frame")
axes[0].set_ylabel("Position of the hand")
figure.suptitle("The training series, each from 20 coefficients, with 30% of points missing")
figure.savefig("gunpoint.png", dpi=110)
print("\nSaved gunpoint.png")
