import datetime

import dateutil.tz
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
@pytest.mark.filterwarnings("ignore:.*far beyond")
def test_the_days_stop_at_the_ends_of_the_training_dates(moment):
    days = (moment - datetime.datetime(2023, 1, 31)) / datetime.timedelta(days=1)
    close(np.asarray(encoder_of(DAYS)({"when": [moment]}))[0, 0], np.clip(days, 0, 59 * 11), 1e-4)


def test_a_season_that_was_not_covered_is_an_average_one(tmp_path, recwarn):
    spring = pd.Series(pd.date_range("2023-02-01", "2023-06-30"))
    encoder = encoder_of(spring)
    waves = np.asarray(encoder({"when": spring}))[:, 1:3]
    later = {"when": pd.to_datetime(["2023-11-20", "2024-02-11"])}
    assert not recwarn.list
    with pytest.warns(UserWarning, match="'when' has dates such as 2024-02-11, far") as caught:
        found, _ = np.asarray(encoder(later)), encoder(later)
    assert len(caught) == 1
    close(found[0, 1:3], waves.mean(axis=0))
    close(found[1, 1:3], waves[10], 0.01)
    model = nntrf.adapt_pipeline([encoder], {"when": spring}, verbose=0)
    model.save(tmp_path / "dates.keras")
    close(keras.saving.load_model(tmp_path / "dates.keras").predict(later, verbose=0), found, 1e-4)


def test_a_traced_model_follows_a_longer_range():
    encoder, last = nntrf.TableEncoder(), {"when": DAYS[-1:]}
    encoder.adapt({"when": DAYS[:55]})
    inputs = encoder.model_inputs()
    model = keras.Model(inputs, encoder(inputs))
    assert model.predict(encoder.as_model_input(last), verbose=0)[0, 0] == 54 * 11
    encoder.adapt({"when": DAYS})
    assert model.predict(encoder.as_model_input(last), verbose=0)[0, 0] == 59 * 11


def test_missing_values_and_misfits():
    encoder = encoder_of(DAYS.where(DAYS.index > 0))
    for missing_value in (pd.NaT, None, " "):
        assert np.isnan(encoder({"when": [missing_value]})).all()
    for misfit in ("31/01/2024", 20240131):
        with pytest.raises(ValueError, match="'when' held dates.*pd.to_datetime"):
            encoder({"when": [misfit]})


@pytest.mark.parametrize(
    "values", [["1.2.10", "1.3.11"], ["4-6", "7-9"], ["2009-10", "2010-11"], ["Room 12", "Hall 14"]]
)
def test_other_text_with_digits_is_no_date(values):
    assert encoder_of(values).output_names == [f"when={value}" for value in sorted(values)]


MONTHS = pd.Series(pd.date_range("1996-01-01", periods=90, freq="MS"))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("spelling", ["%Y-%m", "%b %Y", "%B %Y", "%m/%Y", "%b-%y", "%YM%m"])
def test_months(spelling):
    close(outputs(MONTHS.dt.strftime(spelling)), outputs(MONTHS)[:, :3])


def test_quarters():
    close(outputs(MONTHS[::3].dt.to_period("Q").astype(str)), outputs(MONTHS[::3])[:, :3])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "spelling",
    [
        "%m/%d/%Y %I:%M %p",
        "%Y-%m-%d %I:%M:%S%p",
        "%b %d, %Y at %I:%M %p",
        "%d.%m.%y %H:%M",
        "%Y%m%dT%H%M%SZ",
    ],
)
def test_dates_with_clocks(spelling):
    close(outputs(MOMENTS.dt.strftime(spelling)), outputs(MOMENTS))


@pytest.mark.filterwarnings("error::UserWarning")
def test_times_of_day():
    share = ((MOMENTS - MOMENTS.dt.normalize()) / pd.Timedelta(days=1)).to_numpy()
    expected = np.column_stack([share, np.sin(2 * np.pi * share), np.cos(2 * np.pi * share)])
    twelve = MOMENTS.dt.strftime("%I:%M %p")
    dotted = twelve.str.lstrip("0").str.replace(" AM", "a.m.").str.replace(" PM", "p.m.")
    for column in (MOMENTS.dt.strftime("%H:%M"), twelve, dotted, MOMENTS.dt.time):
        close(outputs(column), expected)


def test_years_of_two_digits():
    born = pd.Series(pd.date_range("1948-03-13", periods=120, freq="131D"))
    with pytest.warns(UserWarning, match="taken as 1948 to 1990"):
        encoder = encoder_of(born.dt.strftime("%d/%m/%y"))
    close(encoder({"when": born.dt.strftime("%d/%m/%y")}), outputs(born))
    close(encoder({"when": ["13/03/48"]}), outputs(born)[:1])


def test_the_place_of_a_short_year(recwarn):
    for spelling in ("%y/%m/%d", "%y-%m-%d", "%d-%m-%y", "%y.%m.%d"):
        close(outputs(DAYS.dt.strftime(spelling)), outputs(DAYS))
    assert not recwarn.list
    with pytest.warns(UserWarning, match="year is taken to come last.*'%y/%m/%d'"):
        encoder_of(["13/01/24", "14/01/24"])


@pytest.mark.parametrize(
    ("values", "message"),
    [(["45:10", "31:07"], "to_timedelta"), (["2024-01-15 14:00 CST"], "cannot be read for sure")],
)
def test_what_is_not_sure_is_said(values, message):
    with pytest.warns(UserWarning, match=message):
        encoder_of(values)


def test_placeholders_among_dates_are_missing():
    texts = ["#VALUE!", "-", *DAYS.dt.strftime("%d %b %Y")]
    with pytest.warns(UserWarning, match="'#VALUE!', '-' among its dates") as caught:
        found = outputs(texts)
    assert len(caught) == 1
    assert np.isnan(found[:2]).all()
    close(found[2:], outputs(DAYS))


ZONES = [
    "Europe/Oslo",
    dateutil.tz.gettz("Europe/Oslo"),
    datetime.timezone(datetime.timedelta(hours=-3, minutes=-30)),
    dateutil.tz.tzoffset("own", 7200),
]


def containers(zoned):
    texts = zoned.astype(str)
    return [
        zoned,
        zoned.astype(object),
        zoned.astype("category"),
        list(zoned),
        texts,
        texts.astype("category"),
    ]


@pytest.mark.filterwarnings("ignore:.*had no zone")
@pytest.mark.parametrize("zone", ZONES, ids=["named", "dateutil", "fixed", "dateutil fixed"])
def test_a_moment_does_not_depend_on_its_container(zone):
    zoned = MOMENTS.dt.tz_localize("UTC").dt.tz_convert(zone)
    local = zoned.dt.tz_localize(None)
    for encoder in map(encoder_of, [local, *containers(zoned)[:4]]):
        for later in containers(zoned):
            close(encoder({"when": later}), outputs(local))


def test_compact_offsets():
    encoder = encoder_of(MOMENTS.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"))
    compact = ["20240315T140000Z", "20240315T160000+0200", "2024-03-15T09:00-05"]
    close(encoder({"when": compact}), np.tile(encoder({"when": ["2024-03-15 23:00"]}), (3, 1)))


def test_naive_dates_among_zoned_ones_get_a_message():
    zoned = MOMENTS.dt.tz_localize("Asia/Tokyo")
    encoder = encoder_of(zoned)
    for mixed in ([zoned[0], *MOMENTS[1:]], [MOMENTS[0], *zoned[1:]]):
        for column in (mixed, list(map(str, mixed))):
            with pytest.warns(UserWarning, match="offset and dates without"):
                close(encoder({"when": column}), outputs(MOMENTS))
            with pytest.raises(ValueError, match="offset and dates without"):
                encoder_of(column)
    with pytest.warns(UserWarning, match="had no zone"):
        encoder_of(MOMENTS)({"when": zoned})


def test_durations_are_seconds():
    close(outputs(pd.Series(pd.to_timedelta(["1min", "2h"]))), [[60], [7200]])


@pytest.mark.also_on_jax
@pytest.mark.slow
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
