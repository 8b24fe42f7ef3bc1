"""A direct call, `predict` and the exports agree, and a query with two readings gets a message."""

import pickle
import tempfile
import unicodedata
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import tensorflow as tf
from helpers import LAYERS, adapted, close, pipeline_of, run_python

import keras_nntrf as nntrf
from keras_nntrf.backend import to_numpy
from keras_nntrf.pipeline.exports import probes

PLACES = [
    "İZMİR",
    "ISPARTA",
    "I\u011fd\u0131r",
    "ব\u09dcাল",
    "रु\u095cकी",
    "Ha\u0300 Nô\u0323i",
    "Huế",
    "ΣΊΣ",
]
COLUMNS = {
    "unix seconds": lambda steps: 1_720_000_000 + 7 * steps,
    "milliseconds": lambda steps: 1_720_000_000_000 + 3 * steps,
    "above 32 bits": lambda steps: 2**31 + steps * 10**8,
    "fine fractions": lambda steps: 47.3769 + steps * 1e-6,
    "late dates": lambda steps: pd.Timestamp("2035-01-01") + pd.to_timedelta(steps * 90, "D"),
    "early dates": lambda steps: pd.Timestamp("1880-01-01") + pd.to_timedelta(steps * 90, "D"),
    "digit dates": lambda steps: 20230101 + steps % 28 + steps // 28 * 100,
    "places": lambda steps: np.array(PLACES)[steps % len(PLACES)],
}


def on_every_path(model, x, formats=("tf_saved_model", "onnx")):
    yield "call", to_numpy(model(x))
    yield "predict", model.predict(x, verbose=0)
    yield "in batches", model.predict(x, batch_size=32, verbose=0)
    yield "loaded", pickle.loads(pickle.dumps(model)).predict_on_batch(x)
    with tempfile.TemporaryDirectory() as folder:
        for format in formats:
            path = Path(folder, "m.onnx" if format == "onnx" else "m")
            model.export(path, format, verbose=False, keep_rows=True)
            inputs = nntrf.to_inputs(x, model, format="onnx")
            if format == "onnx":
                yield format, onnxruntime.InferenceSession(path).run(None, inputs)[0]
            else:
                loaded = tf.saved_model.load(path)
                serve = loaded.signatures["serving_default"]
                yield format, serve(**{k: tf.constant(v) for k, v in inputs.items()})["output_0"]


def assert_all_give(expected, model, x, tolerance=1e-3):
    errors = {path: np.abs(found - expected).max() for path, found in on_every_path(model, x)}
    assert max(errors.values()) < tolerance, errors


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kinds", [list(COLUMNS)[::2], list(COLUMNS)[1::2]], ids=", ".join)
def test_tables_with_demanding_columns(kinds, rng):
    x = pd.DataFrame({kind: COLUMNS[kind](rng.permutation(48)) for kind in sorted(kinds)})
    model = pipeline_of([nntrf.TableEncoder(), nntrf.PNNLayer(smoothing=1)], x, rng.normal(size=48))
    assert_all_give(to_numpy(model(x)), model, x)


@pytest.mark.also_on_jax
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("with_encoder", [False, True])
@pytest.mark.slow
def test_each_row_is_told_from_the_next(with_encoder):
    steps = np.arange(32)
    kinds = list(COLUMNS) if with_encoder else ["milliseconds"]
    x = pd.DataFrame({kind: COLUMNS[kind](steps) for kind in kinds})
    layers = [nntrf.TableEncoder()] * with_encoder + [nntrf.KNNLayer(1, standardize=True)]
    model = pipeline_of(layers, x, steps + 0.5)
    assert_all_give(steps[:, None] + 0.5, model, x)
    drawn = probes.probe_inputs(model)["milliseconds" if with_encoder else "features"]
    assert len(np.unique(drawn)) > 16 and np.nanmax(np.abs(drawn - 1.72e12)) < 1e3


@pytest.mark.also_on_jax
def test_an_array_of_large_whole_numbers():
    x = COLUMNS["above 32 bits"](np.arange(30))[:, None]
    model = pipeline_of([nntrf.KNNLayer(1)], x, np.arange(30) + 0.5)
    close(model.predict(x, verbose=0), np.arange(30)[:, None] + 0.5)


@pytest.mark.parametrize("format", ["tf_saved_model", "onnx"])
@pytest.mark.slow
def test_an_export_knows_each_spelling_of_a_category(format, tmp_path):
    model = pipeline_of([nntrf.TableEncoder(), nntrf.KNNLayer(1)], {"place": PLACES}, range(8))
    forms = [[unicodedata.normalize(form, place) for place in PLACES] for form in ("NFC", "NFD")]
    texts = np.array([*PLACES, *forms[0], *forms[1], *(f" {p} " for p in PLACES)], object)[:, None]
    model.export(path := tmp_path / f"m.{format}", format, verbose=False)
    if format == "onnx":
        found = onnxruntime.InferenceSession(path).run(None, {"place": texts})[0]
    else:
        loaded = tf.saved_model.load(path)
        found = loaded.serve({"place": tf.constant(texts)})
    assert np.argmax(found, axis=1).tolist() == [*range(8)] * 4


@pytest.mark.subprocess
def test_under_a_turkish_locale():
    code = """
        from keras_nntrf.backend import text
        found = text.stripped_and_lowered(text.to_tensor(["ITALY", "\\u0130zmir"])).numpy()
        assert [value.decode() for value in found] == ["italy", "i\\u0307zmir"]
    """
    run_python(code, LC_ALL="tr_TR.UTF-8")


@pytest.mark.slow
def test_copies_of_training_rows_under_votes_by_distance(rng):
    x = rng.normal(size=(300, 4))
    x[150:] = x[:150] + 1e-5 * rng.normal(size=(150, 4))  # as near to each other as rounding
    y = np.sin(2 * x[:, 0]) + 0.5 * rng.normal(size=300)
    model = pipeline_of([LAYERS["nntrf"](), nntrf.KNNLayer(6, weights="distance")], x, y)
    assert_all_give(to_numpy(model(x)), model, x, 5e-3)


def encoder_of(values):
    return adapted(nntrf.TableEncoder(), {"c": values})


@pytest.mark.parametrize(
    ("known", "query", "said"),
    [
        (["3,5", "1.200,25", "80"], [1.2], "point of 1.2 is taken as a decimal"),
        (["12%", "40%", "7.5%"], [0.12], "0.12 is taken as 0.12%"),
        (["12%", "40%", "7.5%"], ["0.12", "5%"], "0.12 is taken as 0.12%"),
    ],
)
def test_a_bare_number_with_two_readings_gets_a_message(known, query, said):
    encoder = encoder_of(known)
    with pytest.warns(UserWarning, match=f"'c'.*{said}"):
        encoder({"c": query})
    with warnings.catch_warnings(action="error"):
        close(encoder(nntrf.to_inputs({"c": known}, encoder)), encoder({"c": known}))


@pytest.mark.parametrize("with_encoder", [False, True])
def test_a_column_that_arrives_empty_is_named(with_encoder, rng):
    x = pd.DataFrame(rng.normal(size=(60, 3)), columns=["rent", "size", "floor"])
    x.loc[4, "floor"] = np.nan
    model = pipeline_of([nntrf.TableEncoder()] * with_encoder + [LAYERS["nntrf"]()], x, x.rent > 0)
    model = pickle.loads(pickle.dumps(model))
    for ask in (model, model.predict_on_batch, model.embed):
        with pytest.warns(UserWarning, match="Columns 'rent' have only missing"):
            ask(x.assign(rent=np.nan, floor=np.nan))
    with warnings.catch_warnings(action="error", category=UserWarning):
        model(x.assign(floor=np.nan, rent=x.rent.mask(x.index < 30)))


@pytest.mark.parametrize("zero", [0x660, 0x966, 0x9E6, 0xE50])
def test_digits_of_other_scripts(zero):
    def written(texts):
        return [text.translate({48 + i: zero + i for i in range(10)}) for text in texts]

    close(encoder_of(written(["12.5", "-30"]))({"c": written(["407.25"])}), [[407.25]])
    days = [f"2024-03-{day}" for day in range(10, 30)]
    close(encoder_of(written(days))({"c": written(days)}), encoder_of(days)({"c": days}))


@pytest.mark.parametrize("word", ["today", "now"])
def test_today_is_no_date(word):
    with pytest.raises(ValueError, match=f"holds '{word}', which are not dates"):
        encoder_of(["2024-03-05", "2024-06-17"])({"c": [word]})


@pytest.mark.parametrize(("step", "dtype"), [(1801, "float32"), (1501, "float64")])
def test_float64_is_taken_once_rounding_reaches_a_share_of_the_spread(step, dtype):
    # Float32 has steps of 2 here, so an odd number loses 1. The spread is twice `step`.
    x = {"n": 2**24 + 10_001 + 4 * step * (np.arange(30) % 2)}
    assert adapted(nntrf.TableEncoder(), x).input_dtypes() == {dtype}


def test_the_largest_size():
    assert nntrf.StackedLayer(5000).size == 5000
    with pytest.raises(ValueError, match="at most 5,000"):
        nntrf.StackedLayer(5001)
