"""What a step must bring to the chain, and what the chain then does for it."""

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import X, Y, close, make_rows, pipeline_of
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import keras_nntrf as nntrf
from keras_nntrf.layers.fit import Fit
from keras_nntrf.layers.frozen import FrozenLayer


@keras.saving.register_keras_serializable(package="tests")
class LDALayer(FrozenLayer):
    """A whole supervised reducer: a fit and a transform."""

    task = "classification"

    def __init__(self, size, **kwargs):
        super().__init__(**kwargs)
        self.size = size

    def _learn(self, rows, options):
        lda = LinearDiscriminantAnalysis(n_components=self.size).fit(rows.x, rows.y.values)
        return Fit(self.size, {"center": lda.xbar_, "axes": lda.scalings_[:, : self.size]})

    def _transform(self, ops, schema, weights, x):
        return ops.matmul(ops.cast(x, "float32") - weights["center"], weights["axes"])


@pytest.mark.also_on_jax
def test_a_fit_and_a_transform_make_a_reducer(tmp_path):
    model = pipeline_of([LDALayer(2), nntrf.KNNLayer("auto")], X, Y)
    new, truth = make_rows(900, seed=1)
    close(model.embed(new), LinearDiscriminantAnalysis().fit(X, Y).transform(new), 1e-3)
    accuracy = np.mean(model.predictor.decode(model(new)) == truth)
    assert model.held_out_score == pytest.approx(accuracy, abs=0.08)
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    close(loaded.predict(new[:9], verbose=0), model(new[:9]), 1e-4)
    assert loaded.novelty(10 * new[:9]).min() > 0.99


def test_such_a_reducer_is_cross_fitted(rng):
    x, y = rng.normal(size=(200, 150)), np.arange(200) % 2
    model = pipeline_of([LDALayer(1), nntrf.KNNLayer(5)], x, y)
    assert np.mean(model.predictor.decode(model(x)) == y) > 0.9
    assert model.held_out_score < 0.65


@pytest.mark.usefixtures("quick_members")
def test_auto_pipeline_plans_its_columns_once(monkeypatch):
    calls, learn = [], nntrf.TableEncoder.learn
    monkeypatch.setattr(nntrf.TableEncoder, "learn", lambda *a: calls.append(1) or learn(*a))
    nntrf.auto_pipeline({"a": X[:, 0], "b": np.array(["u", "v", "w"])[Y]}, Y, verbose=0)
    assert len(calls) == 1


@pytest.mark.usefixtures("quick_members")
@pytest.mark.slow
def test_every_entry_point_makes_the_same_encoder(rng, monkeypatch):
    y = np.arange(120) % 2
    words = np.array(["cold soup at table", "fine soup at table"])[y]
    frame = pd.DataFrame(
        {
            "review": [f"{text} {i}" for i, text in enumerate(words)],
            "zone": pd.Categorical(rng.choice([10, 20, 30], 120)),
            "price": np.where(np.arange(120) % 9, rng.normal(size=120), np.nan),
        }
    )
    seen, learn = [], nntrf.TableEncoder.learn

    def recording(self, rows, options):
        fit = learn(self, rows, options)
        seen.append(fit.schema.facts.plan)
        return fit

    monkeypatch.setattr(nntrf.TableEncoder, "learn", recording)
    space = nntrf.NNTrfHyperModel(size=1, iterations=3, decay=1, hidden_size=None, sigmoid=False)
    methods = {"reducers": {"none": None}, "predictors": {"knn": nntrf.KNNLayer()}}
    for x in (frame, frame[["zone", "price"]], list(frame.review)):
        seen.clear()
        names = nntrf.auto_pipeline(x, y, verbose=0).encoder.output_names
        nntrf.NNTrfTransformer(1, iterations=3, decay=1).fit(x, y).transform(x)
        nntrf.NNTrfTuner(space).search(x, y, verbose=0)
        nntrf.compare(x, y, **methods, verbose=0)
        assert seen == [seen[0]] * 4
        assert {"zone=20", "price=<missing>"} < set(names) or "text:cold" in names


def test_labels_can_belong_to_positions_or_to_whole_sequences():
    x, per_position = X.reshape(30, 4, 4), Y.reshape(30, 4)
    steps = [keras.layers.Rescaling(2.0), LDALayer(2), keras.layers.Identity(), nntrf.KNNLayer(3)]
    assert pipeline_of(steps, x, per_position).held_out_predictions.shape == (120, 3)
    steps = [keras.layers.Rescaling(2.0), nntrf.PCALayer(2), keras.layers.Flatten()]
    model = pipeline_of([*steps, nntrf.KNNLayer(3)], x, Y[::4], sample_weight=np.arange(30) + 1)
    assert model.held_out_predictions.shape == tuple(model(x).shape) == (30, 3)
