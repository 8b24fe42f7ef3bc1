import keras
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf
from helpers import X, Y, close, make_rows, make_table

import keras_nntrf as nntrf


def fitted(*data, **keywords):
    return nntrf.auto_pipeline(*data, **{"seed": 0, "verbose": 0, **keywords})


class Chosen(Exception):
    pass


@pytest.fixture
def chosen(monkeypatch):
    """Gives the names of the layers that `auto_pipeline` chooses, without adapting them."""

    def stop(labelled, encoder, layers):
        raise Chosen(" ".join(type(layer).__name__ for layer in filter(None, [encoder, *layers])))

    def names(*data, **keywords):
        with pytest.raises(Chosen) as caught:
            fitted(*data, verbose=1, **keywords)
        return str(caught.value)

    monkeypatch.setattr("keras_nntrf.auto.report.describe_choice", stop)
    return names


def test_the_rule(chosen, tmp_path):
    many, frame = make_rows(1000), make_table()
    np.save(tmp_path / "x", X)
    assert chosen(X, Y) == chosen(pd.DataFrame(X), Y) == "StackPredictor"
    assert chosen(*frame) == "TableEncoder StackPredictor"
    streamed = "DeepMetricLayer KNNLayer"
    assert chosen(*many, memory_budget=32_000) == chosen(X, Y) != streamed
    assert chosen(*many, memory_budget=31_999) == streamed
    assert chosen(np.load(tmp_path / "x.npy", "r"), Y, memory_budget=100) == streamed
    assert chosen(scipy.sparse.csr_array(X), Y) == "NNTrfLayer KNNLayer"
    assert chosen(np.tile(X, 1251), Y) == "NNTrfLayer KNNLayer"
    assert chosen(*frame, keep_rows=False) == "TableEncoder StackPredictor"


@pytest.mark.usefixtures("quick_members")
def test_its_embedding_is_the_one_that_one_would_write_by_hand(capsys):
    frame, y = make_table()
    encoder = nntrf.TableEncoder(text="auto", missing_indicators=True)
    steps = [encoder, nntrf.StackedLayer(4, seed=0)]
    weights = np.arange(120) % 3
    by_hand = nntrf.adapt_pipeline(steps, frame, y, sample_weight=weights, verbose=0)
    close(fitted(frame, y, size=4, sample_weight=weights).embed(frame), by_hand(frame))
    assert capsys.readouterr().out == ""


def test_the_report(capsys):
    frame, y = make_table()
    frame = frame.assign(id=[f"c{i}" for i in range(120)], day="2024-03-15")
    with pytest.warns(UserWarning, match="look like ids") as caught:
        model = nntrf.auto_pipeline(frame, y, seed=0)
    assert len(caught) == 1
    weights = model.reducer.member_weights.items()
    assert capsys.readouterr().out.splitlines() == [
        "Numbers: 'Age', 'net income', '区'",
        "Categories: 'año/colour'",
        "Yes or no: 'class'",
        "Dates: 'day'",
        "Left out, as ids: 'id'",
        "Target: 2 classes",
        "Layers for 120 rows: TableEncoder, StackedLayer",
        "Members: " + ", ".join(f"{name} {100 * weight:.0f}%" for name, weight in weights),
        f"Held-out accuracy: {model.held_out_score:.3f}, where a constant gets "
        f"{np.mean(y == 'no'):.3f}",
        "The model holds all 120 training rows, and so do its files.",
    ]


@pytest.mark.slow
def test_whole_numbers_are_told_apart_unless_the_user_has_said(capsys, rng, quick_members):
    x = rng.normal(size=(400, 3))
    counts = rng.poisson(np.exp(1 + 0.7 * x[:, 0]))
    assert fitted(x, counts, verbose=1).predictor.classes is None
    assert (
        'taken as amounts (if that is wrong, pass task="classification")' in capsys.readouterr().out
    )
    counts = counts.clip(0, 6)
    assert len(fitted(x, counts, task="classification").predictor.classes) == 7
    assert len(fitted(x, pd.Series(counts, dtype="category")).predictor.classes) == 7
    assert len(fitted(x, counts, class_weight="balanced").predictor.classes) == 7


def test_the_score_of_a_linear_reducer_is_an_honest_one(capsys, rng):
    sparse = scipy.sparse.random_array((300, 200), density=0.1, format="csr", random_state=rng)
    with pytest.warns(UserWarning, match="next to nothing|by heart|chance"):
        fitted(sparse, rng.integers(2, size=300), size=2, verbose=1)
    assert float(capsys.readouterr().out.split("accuracy: ")[1][:5]) < 0.62


@pytest.mark.tensorflow
@pytest.mark.slow
def test_plain_texts_and_datasets(tmp_path, quick_members):
    texts = [f"{topic} number {i}" for i in range(30) for topic in ("lost card", "high fee")]
    fitted(texts, ["card", "fee"] * 30).save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras")
    assert model.predictor.decode(model.predict(["Card lost!"], verbose=0)) == ["card"]
    assert model.neighbors(["a fee"], 1)[1] % 2 == 1
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).batch(50)
    close(fitted(dataset)(X), fitted(X, Y)(X), 1e-4)


@pytest.mark.slow
def test_a_stream_of_amounts_gives_a_model_without_rows(rng):
    x = rng.normal(size=(1500, 3)).astype("float32")
    prices = (1000 + 300 * x[:, 0]).round().astype(int)
    dataset = tf.data.Dataset.from_tensor_slices((x, prices)).batch(500)
    model = fitted(dataset, keep_rows=False, memory_budget=20_000)
    assert not any(layer.holds_rows for layer in model.pipeline_steps())
    assert np.abs(model.predict(x, verbose=0)[:, 0] - prices).mean() < 30


@pytest.mark.usefixtures("quick_members")
def test_an_update_takes_the_size_and_task_of_the_earlier_model():
    earlier = fitted(X[:100], Y[:100], size=2, task="regression")
    updated = fitted(X, Y, align_to=earlier)
    assert (updated.embed(X).shape, updated.predictor.classes) == ((120, 2), None)


@pytest.mark.usefixtures("quick_members")
def test_bad_input_is_named_and_the_advice_works():
    frame = pd.DataFrame({"a": X[:, 0], "code": [f"0{i % 12}" for i in range(120)]})
    with pytest.raises(ValueError, match='astype\\("category"\\)'):
        fitted(frame, Y)
    assert "code=011" in fitted(frame.astype({"code": "category"}), Y).encoder.output_names
    cases = {"no labels": (X,), "differ in length": (X, Y[1:]), "is constant": (X, 0 * Y)}
    for message, data in cases.items():
        with pytest.raises(ValueError, match=message):
            fitted(*data)
    with pytest.raises(TypeError, match="no keyword 'epochs'"):
        fitted(X, Y, epochs=3)


@pytest.mark.usefixtures("quick_members")
def test_several_whole_numbers_are_amounts_and_amounts_as_text_are_questioned():
    assert fitted(X, X[:, :2].round()).predictor.task == "regression"
    prices = [f"${1000 + 7 * (i % 40):,}" for i in range(120)]
    with pytest.warns(UserWarning, match="If these are amounts"):
        nntrf.KNNLayer().adapt(X, prices)


def test_a_quick_fit_answers_every_question():
    (x, y), (new, truth) = make_rows(400), make_rows(600, seed=1)
    model = fitted(x, y, quick=True)
    assert np.mean(model.predictor.decode(model(new)) == truth) > 0.8
    assert model.label_sets(new)[np.arange(600), truth].mean() > 0.85
    assert (y[model.neighbors(new)[1]] == truth[:, None]).mean() > 0.7
    assert model.novelty(10 * new[:9]).min() > 0.99 and not model.drift(new).is_shifted.any()
    close(model.explain(new[:2], of=0).sum(axis=1), model(new[:2])[:, 0], 1e-4)
    assert not np.isnan(model.held_out_embedding).any()


@pytest.mark.usefixtures("quick_members")
def test_warnings_name_the_users_call():
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "id": [f"c{i}" for i in range(120)]})
    with pytest.warns(UserWarning) as caught:
        fitted(frame, np.arange(120) // 60).predict(frame.assign(a=np.nan))
        nntrf.NonlinearTransformer().fit_transform(frame, np.arange(120) // 60)
    assert len(caught) >= 4 and {warning.filename for warning in caught} == {__file__}
