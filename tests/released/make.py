"""Saves a sample of every stored format in a folder named after the version. Never rerun it there.

Run it from the tests' folder, as `python -m released.make`, when a release changes a format. Until
that release, `python -m released.make next` writes samples that can still be replaced.
"""

import contextlib
import pickle
import sys
from pathlib import Path

import keras
import keras_tuner
import numpy as np
import pandas as pd
import scipy.sparse
from helpers import LAYERS, adapted, make_rows, make_table

import keras_nntrf as nntrf

folder = Path(__file__).with_name(sys.argv[1] if sys.argv[1:] else nntrf.__version__)
folder.mkdir()
x, y = make_rows(30)
frame = pd.DataFrame(x, columns=["a", "año", "c/d", "e"])
labels = np.array(["b", "ñ", "a"])[y]
table, answers = make_table(30)
table.to_json(folder / "table.json")
expected = {"x": x, "labels": labels}


def keep(name, model, inputs):
    model.save(folder / f"{name}.keras")
    expected[name] = np.asarray(model(inputs))


for name, make in LAYERS.items():
    keep(name, keras.Sequential([keras.Input((4,)), adapted(make(), frame, labels)]), x)
for name, outputs, targets in [("two_classes", 2, y == 0), ("regression", 1, x[:, 0])]:
    task = "regression" if outputs == 1 else "classification"
    mlp = nntrf.build_mlp(4, outputs, size=2, task=task)
    nntrf.fit_with_restarts(mlp, x, targets, iterations=10, seed=0, verbose=0)
    keep(f"build_mlp_{name}", mlp, x)
steps = [nntrf.TableEncoder(categorical=["区"]), LAYERS["nntrf"](), LAYERS["knn"]()]
keep("table_pipeline", nntrf.adapt_pipeline(steps, table, answers, verbose=0), table)

keep(
    "trainable",
    keras.Sequential([keras.Input((4,)), adapted(LAYERS["nntrf"](), frame, labels).to_trainable()]),
    x,
)
deep = adapted(LAYERS["deep_metric"](), frame, labels).to_trainable()
keep("trainable_deep", model := keras.Sequential([keras.Input((4,)), deep]), x)
model.compile("sgd", nntrf.SoftNeighborLoss("classification"))
keep("compiled_with_the_loss", model, x)
keep(
    "named_columns", nntrf.adapt_pipeline([keras.layers.Normalization(), LAYERS["pca"]()], frame), x
)
several = np.column_stack([y == 1, y > 0])
steps = [LAYERS["nntrf"](), nntrf.KNNLayer("auto")]
keep("several_labels", nntrf.adapt_pipeline(steps, x, several, verbose=0), x)
sparse = scipy.sparse.csr_array(x * (x > 1))
keep(
    "sparse_pipeline",
    nntrf.adapt_pipeline([LAYERS["nntrf"]()], sparse, labels, verbose=0),
    scipy.sparse.csr_array(x),
)
dated = table.assign(when=pd.date_range("2024-01-13", periods=30, freq="9D").strftime("%d.%m.%Y"))
dated.to_json(folder / "dated_table.json")
steps = [nntrf.TableEncoder(drop=["Age"], min_frequency=8), LAYERS["nonlinear"]()]
keep("dated_table_pipeline", nntrf.adapt_pipeline(steps, dated, answers, verbose=0), dated)

published = table.assign(
    price=[f"${1000 + 37 * i:,}" for i in range(30)],
    ticked=np.where(answers == "yes", 1, np.nan),
    month=pd.date_range("2023-01-01", periods=30, freq="MS").strftime("%b %Y"),
    shop=[f"shop {i % 15}" for i in range(30)],
    vector=x[:, :2].tolist(),
    mass=[f"{i} {['kg', 'lbs'][i % 2]}" for i in range(30)],
    note=[f"{answer} said customer {i}" for i, answer in enumerate(answers)],
)
published.to_json(folder / "published_table.json")
keep(
    "published_table_pipeline",
    model := nntrf.auto_pipeline(published, answers, seed=0, verbose=0),
    published,
)
expected["novelty"], expected["neighbors"] = model.novelty(published), model.neighbors(published)[0]
expected["label_sets"] = model.label_sets(published, 0.8)
expected["drift"] = model.drift(published[:10]).distance.sort_index().to_numpy()
expected["embedding"], expected["places"] = model.embed(published), model.held_out_embedding
expected["class_importances"] = model.reducer.class_importances.to_numpy()

regressor = nntrf.AutoRegressor(2, keep_rows=False, random_state=0).fit(table, table.Age**2)
(folder / "regressor.pickle").write_bytes(pickle.dumps(regressor))
expected["regressor"], expected["interval"] = (
    regressor.predict(table),
    regressor.model_.interval(table),
)

wide = pd.DataFrame(np.tile(x[:5], 76)).add_prefix("c")
wide.to_json(folder / "wide_table.json", double_precision=15)
keep(
    "wide_table_pipeline", nntrf.adapt_pipeline([nntrf.TableEncoder(), LAYERS["pca"]()], wide), wide
)

nonlinear = nntrf.NonlinearTransformer(2, random_state=0).fit(frame, labels)
(folder / "nonlinear_transformer.pickle").write_bytes(pickle.dumps(nonlinear))
expected["nonlinear_transformer"] = nonlinear.transform(frame)
transformer = nntrf.NNTrfTransformer(2, iterations=10, random_state=0).fit(frame, labels)
(folder / "transformer.pickle").write_bytes(pickle.dumps(transformer))
expected["transformer"] = transformer.transform(frame)

space = nntrf.NNTrfHyperModel(
    size=[1, 2], iterations=10, decay=[0.1, "auto"], hidden_size=[None, 5]
)
tuner = nntrf.NNTrfTuner(space, max_trials=6, directory=folder, project_name="search")
tuner.search(x, labels, class_weight={"ñ": 2}, verbose=0)
tuner.results().to_csv(folder / "search_results.csv", index=False)
expected["search"] = np.asarray(tuner.get_best_models()[0](x))

hp = keras_tuner.HyperParameters()
space.fit(hp, trial_model := space.build(hp), x, labels)
keep("stock_trial", trial_model, x)


def interrupt(epoch, logs):
    if epoch == 4:
        raise KeyboardInterrupt


layer = nntrf.NNTrfLayer(2, iterations=8, restarts=2, seed=0)
with contextlib.suppress(KeyboardInterrupt):
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=interrupt)]
    adapted(layer, x, labels, callbacks=callbacks, backup_dir=folder / "backup")
expected["backup"] = np.asarray(adapted(layer, x, labels)(x))
np.savez_compressed(folder / "expected.npz", **expected)
