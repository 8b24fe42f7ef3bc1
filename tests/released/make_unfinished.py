"""Adds pickles, and searches and backups that were cut short, to the samples from `make.py`.

Run it once, from the tests' folder and with that version installed, as
`python -m released.make_unfinished`.
"""

import contextlib
import pickle
from pathlib import Path

import keras
import numpy as np
from helpers import adapted, make_rows, make_table

import keras_nntrf as nntrf

folder = Path(__file__).with_name(nntrf.__version__) / "unfinished"
folder.mkdir()
x, y = make_rows(60)
table, answers = make_table(60)
table.to_json(folder / "table.json")
expected = {"x": x, "y": y, "answers": answers}


def keep(name, value, outputs):
    (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))
    expected[name] = np.asarray(outputs)


layer = adapted(nntrf.NNTrfLayer(2, iterations=10, seed=0), x, y)
keep("layer", layer, layer(x))
keep("training_result", layer.training_result, layer.training_result.losses)
steps = [nntrf.TableEncoder(), nntrf.NNTrfLayer(2, iterations=10, seed=0), nntrf.KNNLayer()]
pipeline = nntrf.adapt_pipeline(steps, table, answers, verbose=0)
keep("pipeline", pipeline, pipeline(table))
mlp = nntrf.build_mlp(4, 3, size=2)
nntrf.fit_with_restarts(mlp, x, y, iterations=10, seed=0, verbose=0)
keep("build_mlp", mlp, mlp(x))
space = nntrf.NNTrfHyperModel(size=[1, 2], iterations=10, decay=[0.1, "auto"], seed=None)
tuner = nntrf.NNTrfTuner(space)
tuner.search(x, y, verbose=0)
keep("hypermodel", space, tuner.results().sort_values("trial_id").knn_score)


class HalfTuner(nntrf.NNTrfTuner):
    def on_trial_begin(self, trial):
        if len(self.results()) == 36:
            raise KeyboardInterrupt


for name, data in {"search": (x, y), "table_search": (table, answers)}.items():
    with contextlib.suppress(KeyboardInterrupt):
        HalfTuner(directory=folder, project_name=name).search(*data, verbose=0)
    whole = nntrf.NNTrfTuner()
    whole.search(*data, verbose=0)
    whole.results().to_csv(folder / f"{name}_results.csv", index=False)


def interrupt(epoch, logs):
    if epoch == 4:
        raise KeyboardInterrupt


def fit(name, **keywords):
    quick = {"iterations": 8, "restarts": 2, "decay": "auto", "seed": 0}
    layers = {
        "backup": [nntrf.NNTrfLayer(2, **quick)],
        "wide_backup": [nntrf.NNTrfLayer(1, hidden_size=5, **quick)],
        "table_backup": [nntrf.TableEncoder(), nntrf.NNTrfLayer(2, **quick)],
    }[name]
    inputs, labels = (table, answers) if name == "table_backup" else (x, y)
    return nntrf.adapt_pipeline(layers, inputs, labels, verbose=0, **keywords)(inputs)


for name in ("backup", "wide_backup", "table_backup"):
    with contextlib.suppress(KeyboardInterrupt):
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=interrupt)]
        fit(name, callbacks=callbacks, backup_dir=folder / name)
    expected[name] = np.asarray(fit(name))
np.savez_compressed(folder / "expected.npz", **expected)
