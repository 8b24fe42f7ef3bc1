import io
import re
import warnings

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from helpers import adapted
from hypothesis import given
from hypothesis import strategies as st

import keras_nntrf as nntrf

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

VALUES = np.random.default_rng(0).integers(-150_000, 900_000, 60) / 100
WHOLE = VALUES.round()


def encoder_of(cells):
    return adapted(nntrf.TableEncoder(), {"c": list(cells)})


def numbers(cells, encoder=None):
    outputs = (encoder or encoder_of(cells)).transform_table({"c": list(cells)}).x
    assert outputs.shape[1] == 1
    return outputs[:, 0]


def european(value):
    return f"{value:,.2f}".translate(str.maketrans(",.", ".,"))


def accounting(value, form="{:,.2f}"):
    return form.format(value) if value >= 0 else f"({form.format(-value)})"


SPELLINGS = {
    "dollars": "${:,.2f}".format,
    "sign first": lambda v: f"{'-' * int(v < 0)}£{abs(v):,.2f}",
    "percent": "{:.2f} %".format,
    "unit": "{:.2f}kg".format,
    "two words": "{:,.2f} sq ft".format,
    "speed": "{:.2f} km/h".format,
    "degrees": "{:.2f}°C".format,
    "square": "{:.2f} m2".format,
    "francs": lambda v: f"CHF {v:,.2f}".replace(",", "\u2019"),
    "reais": lambda v: f"R$ {european(v)}",
    "euros": lambda v: f"{european(v)}\xa0€",
    "spaces": lambda v: f"{v:,.2f}".replace(",", "\u202f").replace(".", ",").replace("-", "\u2212"),
    "brackets": accounting,
    "dollars in brackets": lambda v: accounting(v, "${:,.2f}"),
    "dollars before brackets": lambda v: f"$ {accounting(v)} ",
    "minus last": lambda v: f"{abs(v):.2f}{'-' * int(v < 0)}",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_one_unit_gives_the_numbers(spelling):
    cells = [SPELLINGS[spelling](value) for value in VALUES]
    encoder = encoder_of(cells)
    np.testing.assert_allclose(numbers(cells, encoder), VALUES)
    with warnings.catch_warnings(action="ignore"):  # bare numbers can have two readings
        np.testing.assert_allclose(numbers(VALUES, encoder), VALUES)
    np.testing.assert_allclose([numbers([cell], encoder)[0] for cell in cells[:9]], VALUES[:9])


@given(st.lists(st.integers(-(10**9), 10**9), min_size=1, max_size=8))
def test_any_whole_dollars(values):
    assert numbers([accounting(value, "${:,}") for value in values]).tolist() == values


def test_raw_text_in_a_dataset_is_read_too():
    data = tf.data.Dataset.from_tensors({"c": ["$4,000", ""]}).map(encoder_of(["$1", "$2,500"]))
    np.testing.assert_array_equal(next(iter(data)), [[4000], [np.nan]])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,240", "(2,000)", "85"], [1240, -2000, 85]),
        (["(1,240)", "3,000"], [-1240, 3000]),
        (["1,5", "2,250"], [1.5, 2.25]),
        (["0,125", "2,250"], [0.125, 2.25]),
        (["1.240.000", "2.500"], [1_240_000, 2500]),
        (["₹1,24,000", "₹500"], [124_000, 500]),
        (["1 year", "12 Years", "0"], [1, 12, 0]),
        (["$5", "7"], [5, 7]),
        (["1e-3", " 2.500"], [0.001, 2.5]),
    ],
)
def test_the_column_decides(cells, expected):
    assert numbers(cells).tolist() == expected


@pytest.mark.parametrize(
    ("cells", "as_thousands"),
    [(["1,240", "3,500"], [1240, 3500]), (["1.240 €", "3.500 €"], [1240, 3500])],
)
def test_both_pieces_of_advice_on_a_separator_work(cells, as_thousands):
    with pytest.raises(ValueError, match="could go either way") as raised:
        encoder_of(cells)
    advice = re.findall(r"`(column\..*?)`", str(raised.value))
    grouped, decimal = (numbers(eval(code, {"column": pd.Series(cells)})) for code in advice)
    assert grouped.tolist() == as_thousands
    assert (1000 * decimal).tolist() == as_thousands


@pytest.mark.parametrize(
    "forms", [("{} kg", "{} lb"), ("${}", "€{}"), ("{}%", "{}"), ("{}k", "{}M"), ("{}m", "{}M")]
)
def test_mixed_units_become_the_number_and_its_unit(forms):
    is_odd = np.arange(len(WHOLE)) % 9 == 0
    cells = [forms[int(odd)].format(value) for odd, value in zip(is_odd, WHOLE, strict=True)]
    with pytest.warns(UserWarning, match="'c' holds amounts in different units"):
        encoder = encoder_of(cells)
    found = np.asarray(encoder({"c": cells}))
    np.testing.assert_allclose(found[:, 0], WHOLE)
    assert sorted(found[:, 1:].T.tolist()) == sorted([is_odd.tolist(), (~is_odd).tolist()])


def test_mixed_decimal_marks_are_refused():
    with pytest.raises(ValueError, match="mixes decimal points and decimal commas"):
        encoder_of(["1,5", "2.5"])


@pytest.mark.parametrize("later", ["€5", "$5,00", "soon"])
def test_another_form_later_is_refused(later):
    with pytest.raises(ValueError, match=r"held numbers in '\$'"):
        numbers([later], encoder_of(["$1.50", "$2"]))


def test_placeholders_and_a_few_notes_are_missing_values():
    odd = ["-", "?", "#DIV/0!", "n.a.", "(see note)", "70.6\\"]
    cells = [*odd, *map("{} kg".format, VALUES)]
    with pytest.warns(UserWarning, match=re.escape("'-', '?', '#DIV/0!', 'n.a.', '(see note)'")):
        encoder = encoder_of(cells)
    np.testing.assert_array_equal(numbers(cells, encoder), [np.nan] * 6 + list(VALUES))
    assert np.isnan(numbers(["(see note)"], encoder))  # known by now, so without a warning
    with pytest.warns(UserWarning, match="'#REF!' among its numbers"):
        assert np.isnan(numbers(["#REF!"], encoder))


def test_many_notes_are_refused_with_advice_that_works():
    column = pd.Series([*map(str, VALUES), *["on request"] * 20])
    with pytest.raises(ValueError, match="'on request'.*pd.to_numeric"):
        encoder_of(column)
    np.testing.assert_array_equal(numbers(pd.to_numeric(column, errors="coerce"))[:60], VALUES)


@pytest.mark.parametrize(
    "levels",
    [
        ["0", "1", "2", "3+"],
        [" 36 months", " 60 months"],
        ["1st", "2nd", "3rd"],
        ["$0 - $24,999", "$25,000 - $49,999", "150000"],
        [f"{row}{seat}" for row in range(1, 9) for seat in "ABCDEF"],
        [f"{year}{word}" for year in range(1990, 2010) for word in ("PASS", "FAIL")],
        [f"{feet}'{inches}\"" for feet in (5, 6) for inches in range(12)],
        [f"SKU {number}" for number in range(100, 140)],
        [
            f"{number} {street}"
            for number in (3, 8, 21)
            for street in ("Elm", "Oak", "High", "Mill", "Park", "Bay")
        ],
    ],
    ids=lambda levels: levels[-1],
)
def test_categories_with_digits_stay_categories(levels):
    assert len(encoder_of(levels * 4).output_names) == len(levels)


@pytest.mark.parametrize("every", [3, 30])
def test_mostly_distinct_codes_are_ids(every, rng):
    numbers = rng.integers(10_000, 10_400, 200)
    codes = [f"{n}" if i % every else f"C/A {n}" for i, n in enumerate(numbers)]
    with pytest.warns(UserWarning, match="'ticket' look like ids"):
        encoder = adapted(nntrf.TableEncoder(), {"ticket": codes, "fare": numbers / 7})
    assert encoder.dropped == ["ticket"]


HEADER = "town,mass,height,sold\n"
ROWS = "".join(f"t{i % 3},{i * 1.5},{i * i % 17},{'yn'[i % 2]}\n" for i in range(30))


def adapt_on(text, layers=None, **reading):
    frame = pd.read_csv(io.StringIO(text), **reading)
    layers = layers or [nntrf.TableEncoder(), nntrf.KNNLayer()]
    nntrf.adapt_pipeline(layers, frame.iloc[:, :-1], frame.iloc[:, -1], verbose=0)
    return layers[0].output_names


@pytest.mark.parametrize(
    ("text", "skipped"),
    [
        ("Sales,,,\n,,,\n" + HEADER + ROWS, 2),
        (HEADER + ",kg,cm,\n" + ROWS, [1]),
        (HEADER + "name,kg,-,y/n\n" + ROWS, [1]),
    ],
    ids=["title", "units", "one unit"],
)
def test_a_title_or_units_are_named_with_the_rows_to_skip(text, skipped):
    for layers in (None, [nntrf.KNNLayer()]):
        with pytest.raises(ValueError, match=re.escape(f"skiprows={skipped}")) as raised:
            adapt_on(text, layers)
        assert "Column" not in str(raised.value)
    assert adapt_on(text, skiprows=skipped) == adapt_on(HEADER + ROWS)


def test_a_header_among_shuffled_rows_is_found():
    frame = pd.read_csv(io.StringIO(HEADER + ROWS + HEADER + ROWS))
    with pytest.raises(ValueError, match="'mass', 'height' where the other rows hold numbers"):
        adapted(nntrf.TableEncoder(), frame.sample(frac=1, random_state=0))


@pytest.mark.parametrize(
    ("end", "message"),
    [
        (",,,\n,,,\n", "blank in `x` too"),
        ("Total,,,\n", "Row 30 is the last one.*totals"),
        (",,,\nTotal,,,\n", "Row 31 is the last one.*others are blank"),
        ("t0,1,2,\nt1,2,3,y\n", "Drop those rows, or give"),
    ],
)
def test_labels_that_are_missing_for_a_spreadsheets_reasons(end, message):
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match=message):
        adapt_on(HEADER + ROWS + end)


def test_full_width_digits_are_numbers():
    encoder, cells = nntrf.TableEncoder(), {"km": ["0.5", "\uff11\uff0e\uff16", "2.25"]}
    encoder.adapt(cells)
    np.testing.assert_allclose(encoder(cells), [[0.5], [1.6], [2.25]], rtol=1e-6)


def ledger(spell=str):
    """Twelve lines of a file, and a line of their totals."""
    rows = np.array([[17 * i % 23 + 0.25, 5 * i % 7 + 1] for i in range(12)])
    lines = [f"{'ab'[i % 2]},{spell(cost)},{count}" for i, (cost, count) in enumerate(rows)]
    return lines, f"All,{spell(rows[:, 0].sum())},{rows[:, 1].sum()}"


def read_lines(lines):
    return pd.read_csv(io.StringIO("\n".join(["shop,cost,count", *lines])))


@pytest.mark.parametrize("spell", [str, "${:.2f}".format])
@pytest.mark.parametrize("row", [0, 5, 12])
def test_a_row_of_totals_is_named(spell, row):
    lines, totals = ledger(spell)
    adapted(nntrf.TableEncoder(), read_lines(lines))
    with pytest.raises(ValueError, match=f"Row {row} holds the sums.*'cost', 'count'"):
        adapted(nntrf.TableEncoder(), read_lines([*lines[:row], totals, *lines[row:]]))


def test_a_row_of_totals_is_named_in_a_table_that_needs_no_encoder():
    lines, totals = ledger()
    with pytest.raises(ValueError, match="Row 12 holds the sums"):
        nntrf.auto_pipeline(read_lines([*lines, totals])[["cost"]], np.arange(13) / 2)


@pytest.mark.parametrize("line", ["-----,----,-----", "-,-,-", "=====,,", "—, —, —"])
def test_a_row_of_dashes_is_named(line):
    with pytest.raises(ValueError, match="Row 0 holds only dashes"):
        adapted(nntrf.TableEncoder(), read_lines([line, *ledger()[0]]))


def test_rows_that_only_resemble_totals_or_dashes_are_data():
    with pytest.warns(UserWarning, match="count as missing"):
        adapted(nntrf.TableEncoder(), read_lines([*ledger()[0], "-,-,-", "a,-,3", ",,"]))
    adapted(nntrf.TableEncoder(), {"dose": 2.0 ** np.arange(14)})
    adapted(nntrf.TableEncoder(), {"visits": [0, 1, 1, 0, 1, 3]})
