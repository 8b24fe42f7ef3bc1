"""Vectors, scripts without spaces, several units, and the less usual ways to write a date."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
import tensorflow as tf
from helpers import X, Y, adapted, close, pipeline_of, skip_on_older_keras
from hypothesis import given
from hypothesis import strategies as st

import keras_nntrf as nntrf
from keras_nntrf.backend import NUMPY, text
from keras_nntrf.data.columns import dates

VECTORS = X[:, :3].round(3)
DAYS = pd.date_range("2011-08-25", periods=60, freq="9D")


def as_saved(frame):
    return pd.read_csv(io.StringIO(frame.to_csv(index=False)))


def with_gap(cells):
    return pd.DataFrame({"v": [None, *cells[1:]], "w": X[:, 3]})


FORMS = {
    "arrays": lambda: with_gap(list(VECTORS)),
    "lists": lambda: with_gap(VECTORS.tolist()),
    "saved lists": lambda: as_saved(with_gap(VECTORS.tolist())),
    "saved arrays": lambda: as_saved(with_gap(list(VECTORS))),
    "polars lists": lambda: pl.DataFrame(with_gap(VECTORS.tolist()).to_dict("list")),
    "polars arrays": lambda: FORMS["polars lists"]().cast({"v": pl.Array(pl.Float64, 3)}),
    "matrix": lambda: {"v": np.vstack([np.full(3, np.nan), VECTORS[1:]]), "w": X[:, 3]},
}


@pytest.mark.parametrize("form", FORMS)
def test_vectors_in_every_form(form):
    encoder = adapted(nntrf.TableEncoder(), FORMS[form]())
    assert encoder.output_names == ["v[0]", "v[1]", "v[2]", "w"]
    for make in FORMS.values():
        found = np.asarray(encoder(make()))
        close(found[1:], np.c_[VECTORS, X[:, 3]][1:])
        assert np.isnan(found[0, :3]).all()
    close(encoder({"v": [1, 2, 3], "w": 4}), [1.0, 2, 3, 4])


def test_a_vector_is_one_column_in_importances_and_one_input():
    x = FORMS["arrays"]()
    model = pipeline_of([nntrf.TableEncoder(), nntrf.MLPLayer(3, restarts=1, seed=0)], x, Y)
    assert model.predictor.column_importances.to_dict() == pytest.approx({"v": 1, "w": 0}, abs=0.3)
    assert nntrf.to_inputs(x, model)["v"].shape == (120, 3)
    close(model.predict(x, batch_size=60, verbose=0), model(x))


def test_vectors_that_do_not_fit_are_named():
    with pytest.raises(ValueError, match="'v' holds lists of shapes"):
        adapted(nntrf.TableEncoder(), pd.DataFrame({"v": [[1, 2], [1, 2, 3]]}))
    with pytest.raises(ValueError, match="cut short"):
        long = np.arange(30)[:, None] + np.zeros(2000)
        adapted(nntrf.TableEncoder(), as_saved(pd.DataFrame({"v": list(long)})))
    with pytest.raises(
        ValueError, match="vectors of 3 numbers in `adapt`, but now holds vectors of 2"
    ):
        adapted(nntrf.TableEncoder(), FORMS["arrays"]())(with_gap(list(VECTORS[:, :2])))


def test_the_names_of_bins_are_no_vectors():
    bins = [f"({i % 15}, {i % 15 + 1}]" for i in range(60)]
    assert "b=(0, 1]" in adapted(nntrf.TableEncoder(), {"b": bins}).output_names


@given(st.text("好吃慢กาแ ab,", max_size=12))
def test_ngrams_are_all_pairs_and_triples_within_a_run(value):
    runs = "".join(c if text.UNSPACED.match(c) else " " for c in value).split()
    expected = {run[i : i + n] for run in runs for n in (2, 3) for i in range(len(run) - n + 1)}
    with_them, without = (set(text.split(np.array([value], object), f)[0]) for f in (True, False))
    assert with_them == without | expected


def test_text_without_spaces_is_free_text(rng):
    words = np.array(["วันนี้", "เรา", "สั่ง", "ข้าว", "เพื่อน"])
    y = np.arange(100) % 2
    texts = ["".join([*rng.choice(words, 4), "อร่อย" * int(label)]) for label in y]
    encoder = adapted(nntrf.TableEncoder(text="auto"), {"t": texts})
    close(np.asarray(encoder({"t": texts}))[:, encoder.output_names.index("t:อย")], y)


def with_ending(day):
    return {1: "st", 2: "nd", 3: "rd"}.get(day % 10 if day // 10 != 1 else 0, "th")


@pytest.mark.parametrize(
    "write",
    [
        lambda day: int(f"{day:%Y%m%d}"),
        lambda day: f"{day:%Y%m%d}",
        lambda day: f"{day:%B} {day.day}{with_ending(day.day)}, {day.year}",
        lambda day: f"{day.day}{with_ending(day.day)} of {day:%b %Y}".replace("Sep", "Sept"),
    ],
)
def test_dates_as_digits_and_with_endings(write):
    x = {"d": [*map(write, DAYS), None]}
    expected = adapted(nntrf.TableEncoder(), {"d": DAYS})({"d": [*DAYS, None]})
    np.testing.assert_array_equal(adapted(nntrf.TableEncoder(), x)(x), expected)


@pytest.mark.parametrize("form", ["%Y/%b", "%Y, %B", "%Y%b", "%B/%Y", "%b%Y", "%Y.%b", "%b '%y"])
def test_months_in_any_order_of_year_and_name(form):
    months = pd.date_range("2019-03-01", periods=30, freq="MS")
    x = {"d": list(months.strftime(form))}
    close(np.asarray(adapted(nntrf.TableEncoder(), x)(x))[:, 0], (months - months[0]).days)


@given(st.dates(pd.Timestamp("1900-01-01").date(), pd.Timestamp("2099-12-31").date()))
def test_a_graph_takes_digits_as_well_as_seconds(day):
    seconds = int(pd.Timestamp(day).timestamp())
    values = np.array([int(f"{day:%Y%m%d}"), seconds, dates.MISSING])
    assert dates.from_digits(NUMPY, values).tolist() == [seconds, seconds, dates.MISSING]


def test_a_placeholder_among_digit_dates_is_a_missing_value():
    with pytest.warns(UserWarning, match="among its dates"):
        encoder = adapted(nntrf.TableEncoder(), {"d": ["?", *DAYS.strftime("%Y%m%d")]})
    assert encoder.output_names[0] == "d:days"


def test_a_dataset_of_digit_dates():
    x = {"d": DAYS.strftime("%Y%m%d").astype(int).to_numpy()}
    encoder = adapted(nntrf.TableEncoder(), x)
    close(next(iter(tf.data.Dataset.from_tensors(x).map(encoder))), encoder(x), 1e-4)


@pytest.mark.parametrize("values", [[20240311, 20240399, 20240401], [20240311, 20240312]])
def test_other_numbers_of_eight_digits_stay_numbers(values):
    assert adapted(nntrf.TableEncoder(), {"n": values}).output_names == ["n"]


@pytest.mark.filterwarnings("ignore:.*different units")
def test_a_rare_unit_is_not_stored_and_a_new_one_is_refused():
    x = {"m": [f"{i} {'furlongs' if i == 3 else ['kg', 'lbs'][i % 2]}" for i in range(1, 41)]}
    private = adapted(nntrf.TableEncoder(min_frequency=5), x)
    assert private.output_names == ["m", "m=kg", "m=lbs"]
    close(np.asarray(private(x))[:3], [[1.0, 0, 1], [2, 1, 0], [3, 0, 0]])
    with pytest.raises(ValueError, match="now holds '5 oz'"):
        adapted(nntrf.TableEncoder(), x)({"m": ["5 oz"]})


@pytest.fixture(scope="module")
def whole_stack():
    x = FORMS["arrays"]().assign(
        day=DAYS.strftime("%Y%m%d").astype(int).repeat(2),
        mass=[f"{i} {['kg', 'lbs'][i % 2]}" for i in range(120)],
        code=pd.Categorical(np.arange(120) % 21),
    )
    return nntrf.auto_pipeline(x, Y, seed=0, verbose=0)


@pytest.mark.slow
@pytest.mark.tensorflow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["tf_saved_model", "onnx", "litert"])
def test_they_export_with_a_whole_stack(whole_stack, format, tmp_path):
    if format == "litert":
        skip_on_older_keras("needs Keras's LiteRT export")
    path = tmp_path / {"onnx": "m.onnx", "litert": "m.tflite"}.get(format, "m")
    # The export compares the file with the model, and keeps it only if they agree.
    whole_stack.export(path, format, verbose=False, outputs=["scores", "embedding"], keep_rows=True)
    assert path.exists()


def test_years_among_seasons_are_categories_if_they_repeat():
    years = [*map(str, range(2005, 2017)), "2013/2014", "March 2010", "4T/10"] * 10
    encoder = nntrf.TableEncoder(target_encoding=True)
    with pytest.warns(UserWarning, match="not read as numbers"):
        assert "y:mean" in adapted(encoder, {"y": years}, np.arange(150) % 2).output_names
    with pytest.raises(ValueError, match="mostly look like numbers"):
        adapted(encoder.unadapted_copy(), {"y": years[1:]}, np.arange(149) % 2)


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame,
        pl.DataFrame.to_dict,
        pl.DataFrame.to_arrow,
        lambda frame: frame.to_pandas(use_pyarrow_extension_array=True),
    ],
    ids=["polars", "dict", "arrow", "pandas"],
)
def test_the_fields_of_a_struct_are_columns(convert):
    boxes = [{"size": {"w": 1.5, "h": 4.0}, "kind": "bag"}, {"size": {"w": 2.5, "h": 3.0}}]
    encoder = adapted(nntrf.TableEncoder(), convert(pl.DataFrame({"box": boxes * 3})))
    assert encoder.output_names[:3] == ["box.size.w", "box.size.h", "box.kind=bag"]
    turned = pl.DataFrame({"box": [{"kind": "bag", "size": {"h": 9.0, "w": 7.0}}]})
    close(encoder(convert(turned)), [[7, 9, 1, 0]])
