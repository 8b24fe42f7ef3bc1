"""Search the settings of a `DeepMetricLayer` with a stock KerasTuner, against KNN's accuracy."""

import keras_tuner
from sklearn.model_selection import train_test_split

import keras_nntrf as nntrf

x, y = nntrf.datasets.make_doughnut(6000, num_noise=2, rotate=True, seed=0)
x_train, x_test, y_train, y_test = train_test_split(x, y, random_state=0)
x_fit, x_val, y_fit, y_val = train_test_split(x_train, y_train, random_state=0)


def accuracy_of_knn(hp, x, y, x_new, y_new):
    reducer = nntrf.DeepMetricLayer(
        2,
        hidden_size=hp.Choice("hidden_size", [16, 64]),
        learning_rate=hp.Float("learning_rate", 0.003, 0.05, sampling="log"),
        dropout=hp.Choice("dropout", [0.0, 0.2]),
        iterations=200,
        batch_size=256,
        seed=0,
    )
    knn = nntrf.KNNLayer("auto")
    model = nntrf.adapt_pipeline([reducer, knn], x, y, verbose=0)
    return float((knn.decode(model(x_new)) == y_new).mean())


class Search(keras_tuner.RandomSearch):
    def run_trial(self, trial, *data):
        return {"knn_accuracy": accuracy_of_knn(trial.hyperparameters, *data)}


objective = keras_tuner.Objective("knn_accuracy", "max")
tuner = Search(objective=objective, max_trials=3, seed=1, project_name="deep_search")
tuner.search(x_fit, y_fit, x_val, y_val)

best = tuner.get_best_hyperparameters()[0]
print(best.values)
print(f"Held-out accuracy: {accuracy_of_knn(best, x_train, y_train, x_test, y_test):.3f}")
