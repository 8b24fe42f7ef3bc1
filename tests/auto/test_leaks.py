"""Columns that give the answer away, and advice that `auto_pipeline` can follow."""

import re
import warnings

import numpy as np
import pandas as pd
import pytest
from helpers import adapted, close
from sklearn.model_selection import TimeSeriesSplit

import keras_nntrf as nntrf
from keras_nntrf.auto import leaks
from keras_nntrf.data.table import Table, read_inputs
from keras_nntrf.data.targets import Numbers


def auto(x, y, **options):
    return nntrf.auto_pipeline(x, y, seed=0, verbose=0, **options)


def quietly(x, y, **options):
    with warnings.catch_warnings(action="error", category=UserWarning):
        return auto(x, y, **options)


@pytest.fixture
def frame(rng):
    return pd.DataFrame(rng.normal(size=(240, 2)), columns=["a", "b"])


@pytest.mark.parametrize("kind", ["text", "amounts", "flags", "float32", "with gaps"])
def test_a_copy_of_the_target_is_refused(kind, frame):
    y = {"text": np.where(frame.a > 0, "up", "down"), "flags": frame.a > 0}.get(kind, frame.a * 3)
    copy = pd.Series(y).mask(frame.b > 1) if kind == "with gaps" else y
    x = frame.assign(outcome=copy)
    with pytest.raises(ValueError, match="'outcome' of `x` equals `y`"):
        auto(x.astype("float32") if kind == "float32" else x, y)


def test_also_in_an_array_and_among_several_targets(frame):
    with pytest.raises(ValueError, match="Column 1 of `x` equals"):
        auto(frame.to_numpy(), np.column_stack([frame.a**2, frame.b]))


@pytest.mark.usefixtures("quick_members")
def test_classes_under_other_names_are_named(frame):
    y = np.digitize(frame.a, [-1, 1])
    with pytest.warns(UserWarning, match="'grade' hold the classes"):
        auto(frame.assign(grade=np.array(list("cab"))[y]), y, task="classification")


@pytest.mark.usefixtures("quick_members")
@pytest.mark.parametrize("first", [0, 1, 5001])
def test_row_numbers_are_left_out(first, frame):
    x, y = frame.assign(row=np.arange(240) + first), np.arange(240) >= 120
    with pytest.warns(UserWarning) as said:
        model = auto(x, y)
        transformer = nntrf.NNTrfTransformer(2, iterations=3, decay=1).fit(x, y)
    assert sum("'row' only number the rows" in str(w.message) for w in said) == 2
    assert model.held_out_score < 0.7 and transformer.encoder_.dropped == ["row"]
    close(model(frame), model(x))
    assert quietly(x.assign(row=x.row + 0.5), y).held_out_score > 0.9


@pytest.mark.usefixtures("quick_members")
@pytest.mark.filterwarnings("ignore:.*looks like an id")
def test_years_and_a_lone_column_stay(frame):
    steps = np.arange(240)
    assert auto(frame.assign(year=1780 + steps), steps**1.5).held_out_score > 0.9
    assert auto(pd.DataFrame({"dose": steps}), steps**1.5).held_out_score > 0.9


def two_scores(message):
    return map(float, re.findall(r"-?\d+\.\d{3}", str(message)))


@pytest.mark.parametrize("as_text", [True, False])
@pytest.mark.slow
def test_an_id_that_fixes_the_target_has_two_scores(as_text, frame, rng):
    shops = rng.permutation(np.arange(240) % 40)
    traits = rng.normal(size=(40, 2))[shops] + 0.02 * frame
    x, y = traits.assign(shop=[f"s{i}" for i in shops] if as_text else shops), rng.normal(size=40)
    with pytest.warns(UserWarning, match=r"groups=x\['shop'\]") as said:
        model = auto(x, y[shops])
    known, new = two_scores(said[-1].message)
    assert known == pytest.approx(model.held_out_score, abs=1e-3) and known > 0.8 and new < 0.3
    with warnings.catch_warnings(action="ignore"):  # that it learns nothing
        assert auto(x, y[shops], groups=x["shop"]).held_out_score < 0.3


@pytest.mark.usefixtures("quick_members")
def test_an_id_is_no_concern_if_new_ones_do_as_well(frame, rng):
    sizes = rng.integers(20, 70, 240)
    assert quietly(frame.assign(size=sizes), np.sqrt(sizes)).held_out_score > 0.9


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.slow
def test_rows_in_the_order_of_time_have_two_scores(step, frame, rng):
    x = frame.assign(sold=pd.date_range("2021-03-01", periods=240, freq="3D"))
    y = np.sin(np.arange(240) / 9) + np.arange(240) / 40 + 0.1 * rng.normal(size=240)
    with pytest.warns(UserWarning, match="order of 'sold'.*cv=TimeSeriesSplit") as said:
        auto(x[::step], y[::step])
    among, later = two_scores(said[-1].message)
    assert among > 0.8 and later < 0.3
    with warnings.catch_warnings(record=True) as said:
        auto(x, y, cv=TimeSeriesSplit())
    assert not any("order of" in str(w.message) for w in said)


@pytest.mark.usefixtures("quick_members")
def test_time_is_no_concern_if_other_columns_tell_the_target(frame):
    x = frame.assign(sold=pd.date_range("2021-03-01", periods=240), a=np.sin(np.arange(240) / 4))
    assert quietly(x, 3 * x.a).held_out_score > 0.9


@pytest.mark.usefixtures("quick_members")
@pytest.mark.parametrize(
    "values",
    [
        [f"0{i}" for i in range(10, 22)],
        [f"{i % 12 + 1}/{i // 12 % 12 + 1}/{2001 + i // 144}" for i in range(240)],
    ],
)
def test_the_advice_on_unclear_columns_works(values, frame):
    x = frame.assign(c=np.resize(values, 240))
    with pytest.raises(ValueError, match=r'astype\("category"\)'):
        auto(x, x.a > 0)
    model = auto(x.astype({"c": "category"}), x.a > 0)
    assert {f"c={value}" for value in values} & set(model.encoder.output_names)


@pytest.mark.usefixtures("quick_members")
def test_the_advice_on_ids_works(frame):
    x = frame.assign(c=[f"k{i}" for i in range(240)])
    with pytest.warns(UserWarning, match=r'left out.*astype\("category"\)'):
        auto(x, x.a > 0)
    assert auto(x.astype({"c": "category"}), x.a > 0).encoder.dropped == []


@pytest.mark.parametrize(
    "make",
    [
        lambda size: nntrf.auto_pipeline([[0.0], [1.0]], [0, 1], size=size),
        nntrf.NNTrfLayer,
        nntrf.NonlinearLayer,
        nntrf.DeepMetricLayer,
        nntrf.MLPLayer,
        nntrf.AutoAssociativeLayer,
        lambda size: nntrf.NNTrfHyperModel(size=size),
    ],
)
def test_a_size_beyond_reason_is_refused(make):
    with pytest.raises(ValueError, match="at most 5,000"):
        make(100_000)


@pytest.mark.parametrize(
    ("num_ids", "noise", "is_suspect"),
    [(20, 0.3, True), (19, 0.3, False), (200, 0.3, True), (200, 0.7, False)],
)
def test_an_id_needs_enough_values_and_must_fix_most_of_the_target(num_ids, noise, is_suspect, rng):
    ids = np.arange(1000) % num_ids
    effects = rng.normal(size=num_ids)
    y = (effects / effects.std())[ids] + noise * rng.normal(size=1000)
    rows = Table(np.column_stack([ids, rng.normal(size=1000)]), Numbers(y[:, None]), np.ones(1000))
    assert bool(list(leaks.suspects(rows, None, rows))) == is_suspect


def suspect_names(x, y):
    table = read_inputs(x, keep_columns=False)[0]
    encoder = adapted(nntrf.TableEncoder(), x) if table.needs_encoder else None
    rows = table.replace(targets=Numbers(y[:, None] * 1.0))
    return [suspect.name for suspect in leaks.suspects(table, encoder, rows)]


@pytest.mark.parametrize("spell", [int, float, "{} cm".format])
def test_a_measurement_is_no_id_but_the_same_numbers_in_another_order_are(spell, frame, rng):
    heights = rng.integers(40, size=240)
    for y in (np.sin(heights / 6), heights > 25):
        assert suspect_names(frame.assign(n=list(map(spell, heights))), y) == []
        assert suspect_names(frame.assign(n=list(map(spell, rng.permutation(40)[heights]))), y)


def test_rows_in_the_order_of_their_targets_make_no_id(rng):
    x = pd.DataFrame({"day": [f"d{i}" for i in rng.integers(25, size=1000)]})
    assert suspect_names(x.assign(a=rng.normal(size=1000)), np.arange(1000) > 500) == []
