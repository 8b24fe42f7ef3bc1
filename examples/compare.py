"""Compare this package's reducers with LDA, on wine with 20 noise columns."""

from sklearn.datasets import load_wine
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import keras_nntrf as nntrf

x, y = load_wine(return_X_y=True)
x = nntrf.datasets.add_noise_features(x, 20, rotate=False, seed=0)

reducers = {
    "none": None,
    "nntrf": nntrf.NNTrfLayer(2),
    "pca": nntrf.PCALayer(2),
    "lda": LinearDiscriminantAnalysis(),
    "genetic": nntrf.GeneticSelectionLayer(),
}
predictors = {"knn": nntrf.KNNLayer(), "pnn": nntrf.PNNLayer(), "rbf": nntrf.RBFLayer()}
results = nntrf.compare(x, y, reducers=reducers, predictors=predictors)

print("Mean accuracy over the folds:")
print(results.pivot_table("score", "reducer", "predictor", sort=False).round(3))
nntrf.plots.comparison(results).figure.savefig("comparison.png")
