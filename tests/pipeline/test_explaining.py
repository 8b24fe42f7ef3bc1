"""`model.explain`, and the model's `repr`."""

import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import FRAME, ROOT, X, Y, close, make_table, pipeline_of, quick_layer

import keras_nntrf as nntrf
from keras_nntrf.pipeline.explaining import Explainer
from keras_nntrf.pipeline.model import TrialModel


def network():
    return nntrf.MLPLayer(4, iterations=30, restarts=1, decay=0.1, seed=0)


@pytest.fixture(scope="module")
def table():
    frame, y = make_table()
    rng = np.random.default_rng(1)
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(400, size=120), "D")
    frame["note"] = [" ".join(rng.choice(["late", "paid", "call", "new"], 2)) for _ in frame.index]
    frame["vector"] = list(rng.normal(size=(120, 3)))
    encoder = nntrf.TableEncoder(text=["note"], missing_indicators=True)
    return pipeline_of([encoder, network()], frame, y), frame.set_axis(frame.index + 100)


@pytest.mark.every_backend
def test_raw_columns_add_up_to_the_score(table):
    model, frame = table
    rows = frame[:10].assign(unused=0).iloc[:, ::-1]
    found, scores = model.explain(rows), model.predict(rows)
    assert found.index.equals(rows.index) and list(found) == [*frame, "<baseline>"]
    close(found.sum(axis=1).to_numpy(), scores.max(axis=1))
    yes = model.explain(rows, of="yes")
    close(yes.sum(axis=1).to_numpy(), scores[:, 1])
    assert set(yes.iloc[:, :-1].abs().mean().nlargest(2).index) == {"Age", "año/colour"}
    assert ((yes["año/colour"] > 0) == (rows["año/colour"] == "red")).all()
    assert yes["<baseline>"].iloc[0] == pytest.approx(model.predict(frame)[:, 1].mean(), abs=0.08)


def test_a_row_is_explained_alike_in_any_call(table):
    model, frame = table
    expected = model.explain(frame[:4])[2:3]
    assert model.explain(frame[2:3]).equals(expected)
    assert model.explain(frame.iloc[2]).equals(expected)
    assert model.explain(frame[:0]).shape == (0, 9)


def test_what_cannot_be_explained(table):
    model, frame = table
    for of in ("maybe", 1, ["no", "yes"]):
        with pytest.raises(ValueError, match="classes or labels: 'no', 'yes'"):
            model.explain(frame, of=of)
    with pytest.raises(ValueError, match="Age"):
        model.explain(frame.drop(columns="Age"))
    with pytest.raises(ValueError, match="ends in a predictor"):
        pipeline_of([nntrf.PCALayer(2)], X).explain(X)


def test_numeric_targets_follow_their_formulas(rng):
    x = rng.normal(size=(300, 3)) * [1, 5, 1] + [0, 20, 0]
    slopes = np.array([[2, 0.2, 0], [0, -0.4, 1]])
    model = pipeline_of([nntrf.KernelRidgeLayer(seed=0)], x, x @ slopes.T)
    for of, slope in ((None, slopes[0]), (1, slopes[1])):
        found = model.explain(x[:5], of=of)
        assert list(found) == [0, 1, 2, "<baseline>"]
        assert np.abs(found.iloc[:, :3] - slope * (x[:5] - x.mean(0))).max(axis=None) < 0.25
    with pytest.raises(ValueError, match="positions of the targets: 0, 1"):
        model.explain(x, of=2)
    with pytest.raises(ValueError, match="3 columns"):
        model.explain(x[:, :2])


def test_several_labels_begin_with_the_first():
    model = pipeline_of([network()], FRAME, pd.DataFrame({"a": Y == 1, "b": Y > 0}))
    totals = [model.explain(FRAME[:3], of=of).sum(axis=1) for of in (None, "b")]
    close(np.transpose(totals), model.predict(FRAME[:3]))


def test_a_sparse_row_is_compared_with_an_empty_one(rng):
    x = (rng.random((100, 500)) < 0.02) * 1.0
    x[:, 0], x[0] = np.arange(100) % 2, 0
    rows = scipy.sparse.csr_array(x)
    model = pipeline_of([quick_layer(), network()], rows, x[:, 0].astype(int))
    found = model.explain(rows[:4], of=1).to_numpy()
    close(found.sum(axis=1), model.predict(x[:4])[:, 1])
    assert not found[:, :-1][x[:4] == 0].any() and found[1, :-1].argmax() == 0
    close(model.explain(x[:4], of=1).to_numpy(), found)


def test_a_wide_row_is_compared_with_the_mean_row(rng):
    y = np.arange(40) % 2
    x = rng.normal(size=(40, 450)) + 5 * y[:, None] * (np.arange(450) < 20)
    model = pipeline_of([network()], x, y)
    found = model.explain(x[:2]).to_numpy()
    close(found.sum(axis=1), model.predict(x[:2]).max(axis=1))
    assert found[:, :20].mean() > 3 * np.abs(found[:, 20:-1]).mean()
    close(found[:, -1], model.predict(x.mean(axis=0, keepdims=True))[0], 0.05)


@pytest.mark.slow
@pytest.mark.tensorflow
def test_layers_of_keras():
    model = pipeline_of([keras.layers.Normalization(), network()], FRAME, Y)
    found = model.explain(FRAME[:3].iloc[:, ::-1])
    close(found.sum(axis=1).to_numpy(), model.predict(FRAME[:3], verbose=0).max(axis=1))
    assert found.shape == (3, 5)


@pytest.mark.slow
def test_a_small_table_agrees_with_shap():
    import shap

    frame, y = make_table(30)  # so few rows that all are in the background
    frame = frame.drop(columns="net income")
    model = pipeline_of([nntrf.TableEncoder(), nntrf.PNNLayer(standardize=True)], frame, y)

    def probability(rows):
        return model.predict(pd.DataFrame(rows, columns=frame.columns).astype(frame.dtypes))[:, 1]

    explainer = shap.KernelExplainer(probability, frame.to_numpy())
    expected = explainer.shap_values(frame[:3].to_numpy(), silent=True)
    close(model.explain(frame[:3], of="yes").to_numpy()[:, :-1], expected, 1e-4)


@pytest.mark.slow
def test_a_loaded_model_without_rows(tmp_path, quick_members):
    frame, y = make_table(300)
    frame["smokes"] = (np.arange(300) % 4 == 0) * 1.0
    model = nntrf.auto_pipeline(frame, y, keep_rows=False, seed=0, verbose=0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.explain(frame[:3]).equals(model.explain(frame[:3]))
    assert repr(loaded) == repr(model)

    # The background's rows are well formed, though they come from means of rows.
    rows = pd.DataFrame(Explainer(model, None, None)._background, None, model.encoder.output_names)
    colours = rows.filter(like="colour")
    assert colours.isin([0, 1]).all(axis=None) and (colours.sum(axis=1) == 1).all()
    assert rows["net income"].isna().equals(rows["net income=<missing>"] == 1)
    assert set(rows["smokes"]) == {0, 1} and 0.1 < rows["smokes"].mean() < 0.4


@pytest.mark.slow
@pytest.mark.tensorflow
def test_models_of_earlier_releases():
    for name in ("0.3.0/table", "0.4.0/published_table"):
        model = keras.saving.load_model(ROOT / f"tests/released/{name}_pipeline.keras")
        rows = pd.read_json(ROOT / f"tests/released/{name}.json")[:3]
        close(model.explain(rows).sum(axis=1).to_numpy(), model.predict(rows).max(axis=1), 1e-4)
    model = keras.saving.load_model(ROOT / "tests/released/0.2.0/table_pipeline.keras")
    assert repr(model).endswith("classification>")
    with pytest.raises(ValueError, match="earlier release"):
        model.explain(pd.read_json(ROOT / "tests/released/0.2.0/table.json"))


def test_the_repr_names_the_parts_the_task_and_the_score(table):
    model = table[0]
    score = f"held-out accuracy {model.held_out_score:.3f}"
    assert repr(model) == f"<Pipeline of TableEncoder, MLPLayer; classification; {score}>"
    assert repr(pipeline_of([nntrf.PCALayer(2)], X)) == "<Pipeline of PCALayer>"
    assert repr(keras.models.clone_model(model)) == "<Pipeline of TableEncoder, MLPLayer>"
    assert "TrialModel" in repr(TrialModel())
