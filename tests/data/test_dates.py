import datetime

import keras
import numpy as np
import pandas as pd
import polars as pl
import pytest
import tensorflow as tf
from helpers import adapted, close
from hypothesis import given
from hypothesis import strategies as st

import keras_nntrf as nntrf

DAYS = pd.Series(pd.date_range("2023-01-31", periods=60, freq="11D"))
MOMENTS = pd.Series(pd.date_range("2024-03-01", periods=200, freq="317min"))


def encoder_of(column):
    return adapted(nntrf.TableEncoder(), {"when": column})


def outputs(column):
    return np.asarray(encoder_of(column)({"when": column}))


def test_elapsed_days_and_cycles_by_hand():
    encoder = encoder_of(MOMENTS)
    found = pd.DataFrame(np.asarray(encoder({"when": MOMENTS})), columns=encoder.output_names)
    assert len(found.columns) == 7
    close(found["when:days"], (MOMENTS - MOMENTS[0]) / pd.Timedelta(days=1))
    day = (MOMENTS.dt.hour + MOMENTS.dt.minute / 60) / 24
    week = (MOMENTS.dt.weekday - 3 + day) / 7  # 1970 began on a Thursday
    year = (MOMENTS.dt.dayofyear - 1 + day) / 366
    for name, share, tolerance in [("day", day, 1e-5), ("week", week, 1e-5), ("year", year, 0.03)]:
        close(found[f"when:{name}_sin"], np.sin(2 * np.pi * share), tolerance)
        close(found[f"when:{name}_cos"], np.cos(2 * np.pi * share), tolerance)


@pytest.mark.parametrize(
    ("step", "count", "cycles"),
    [("h", 20, ["day"]), ("D", 20, ["week"]), ("7D", 20, ["year"]), ("D", 1, [])],
)
def test_only_cycles_that_vary_are_kept(step, count, cycles):
    names = encoder_of(pd.date_range("2024-01-01", periods=count, freq=step)).output_names
    assert names == ["when:days", *(f"when:{c}_{w}" for c in cycles for w in ("sin", "cos"))]


SPELLINGS = ["%Y-%m-%d", "%d-%b-%Y", "%b %d, %Y", "%d.%m.%Y", "%m/%d/%Y", "%d/%m/%y", "%Y/%m/%d"]


@pytest.mark.parametrize("spelling", [*SPELLINGS, "%d %B %Y", "%Y-%m-%dT%H:%M:%SZ"])
def test_text_in_one_format_gives_the_same(spelling):
    texts = DAYS.dt.strftime(spelling)
    close(outputs(texts), outputs(DAYS))
    encoder = encoder_of(texts)
    close(encoder({"when": DAYS}), outputs(DAYS))
    close(encoder({"when": texts[1:2]}), outputs(DAYS)[1:2])  # ambiguous on its own
    close(
        next(iter(tf.data.Dataset.from_tensors({"when": list(texts)}).map(encoder))), outputs(DAYS)
    )


def test_every_container_and_type_gives_the_same():
    plain = [day.date() for day in DAYS]
    for column in (plain, pl.Series(plain), DAYS.astype(object), DAYS.dt.to_period("D")):
        close(outputs(column), outputs(DAYS))


def test_a_zone_keeps_its_own_clock():
    local = MOMENTS.dt.tz_localize("Asia/Tokyo")
    encoder = encoder_of(local)
    for later in (
        local,
        local.dt.tz_convert("UTC"),
        MOMENTS,
        pl.from_pandas(local),
        local.astype(str),
    ):
        close(encoder({"when": later}), outputs(MOMENTS))


@given(st.datetimes(datetime.datetime(1700, 1, 1), datetime.datetime(2250, 1, 1)))
def test_any_later_date_counts_from_the_first(moment):
    expected = (moment - datetime.datetime(2023, 1, 31)) / datetime.timedelta(days=1)
    close(np.asarray(encoder_of(DAYS)({"when": [moment]}))[0, 0], expected, 1e-4)


def test_missing_values_and_misfits():
    encoder = encoder_of(DAYS.where(DAYS.index > 0))
    for missing_value in (pd.NaT, None, " "):
        assert np.isnan(encoder({"when": [missing_value]})).all()
    for misfit in ("31/01/2024", 20240131):
        with pytest.raises(ValueError, match="'when' held dates.*pd.to_datetime"):
            encoder({"when": [misfit]})


def test_other_text_with_digits_is_no_date():
    for values in (
        ["1.2.10", "1.3.11"],
        ["12:30", "14:45"],
        ["2023-01", "2023-02"],
        ["4-6", "7-9"],
    ):
        try:
            assert encoder_of(values).output_names == [f"when={value}" for value in values]
        except ValueError as error:
            assert "look like numbers" in str(error)


def test_durations_are_seconds():
    close(outputs(pd.Series(pd.to_timedelta(["1min", "2h"]))), [[60], [7200]])


def test_a_weekly_pattern_is_learned_saved_and_served(tmp_path):
    frame = pd.DataFrame({"when": MOMENTS.dt.strftime("%b %d, %Y %H:%M")})
    y = MOMENTS.dt.day_of_week >= 5
    layers = [nntrf.TableEncoder(), nntrf.NNTrfLayer(2, seed=0), nntrf.KNNLayer()]
    model = nntrf.adapt_pipeline(layers, frame[:150], y[:150], verbose=0)
    expected = np.asarray(model(frame))
    assert np.mean(layers[-1].decode(expected)[150:] == y[150:]) > 0.9
    model.save(tmp_path / "model.keras")
    close(keras.saving.load_model(tmp_path / "model.keras").predict(frame, verbose=0), expected)
    inputs = nntrf.to_inputs(frame, model)
    close(model(inputs), expected)
    if keras.backend.backend() == "tensorflow":
        model.export(tmp_path / "served", verbose=False)
        served = tf.saved_model.load(tmp_path / "served")
        close(served.serve(inputs), expected)
