import io
import keyword
import pickle
import unicodedata

import keras
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tensorflow as tf
from helpers import adapted, close, make_table
from hypothesis import given
from hypothesis import strategies as st
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import OneHotEncoder

import keras_nntrf as nntrf
from keras_nntrf.data.columns.input_names import signature_names

FRAME, _ = make_table()
COLOUR = "año/colour"


def encoder_of(x, **settings):
    return adapted(nntrf.TableEncoder(**settings), x)


def equal(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual), np.asarray(expected))


@pytest.fixture(scope="module")
def encoder():
    return encoder_of(FRAME, categorical=["区"])


def test_matches_scikit_learn(encoder):
    def one_hot(name):
        return OneHotEncoder(sparse_output=False).fit_transform(FRAME[[name]].astype(object))

    parts = [
        FRAME[["Age"]],
        one_hot(COLOUR),
        FRAME[["net income"]],
        one_hot("class"),
        one_hot("区"),
    ]
    equal(encoder(FRAME), np.hstack(parts))
    colours = [f"{COLOUR}={level}" for level in ("blüe", "green", "red", "<missing>")]
    rest = ["net income", "class=False", "class=True", "区=10", "区=20", "区=30"]
    assert encoder.output_names == ["Age", *colours, *rest]
    assert encoder.output_sources == [
        "Age",
        *[COLOUR] * 4,
        "net income",
        *["class"] * 2,
        *["区"] * 3,
    ]


def mixed_missing_values(frame):
    colours = frame[COLOUR].astype(object).to_numpy(copy=True)
    missing = np.flatnonzero(pd.isna(colours))
    colours[missing] = np.resize(np.array([None, np.nan, pd.NA, ""], object), len(missing))
    return frame.assign(**{COLOUR: pd.Series(colours, dtype=object)})


MESSY = {
    "repeated index": lambda f: f.set_axis([3] * len(f)),
    "shuffled index": lambda f: f.set_axis(f.index[::-1]),
    "nullable": lambda f: f.convert_dtypes(),
    "arrow": lambda f: f.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda f: f.astype(object),
    "categories": lambda f: f.astype(
        {COLOUR: pd.CategoricalDtype(["x", "red", "green", "blüe"]), "区": "category"}
    ),
    "float codes": lambda f: f.astype({"区": float}),
    "mixed missing": mixed_missing_values,
    "polars": pl.from_pandas,
    "polars categories": lambda f: pl.from_pandas(f).cast({COLOUR: pl.Categorical}),
    "dict of lists": lambda f: f.to_dict("list"),
    "tensors": lambda f: {
        name: tf.constant(f.fillna({COLOUR: ""})[[name]].to_numpy()) for name in f
    },
}


@pytest.mark.parametrize("form", MESSY)
def test_messy_forms_give_the_clean_result(encoder, form):
    messy = MESSY[form](FRAME)
    equal(encoder(messy), encoder(FRAME))
    again = encoder_of(messy, categorical=["区"])
    equal(again(FRAME), encoder(FRAME))
    assert again.output_names == encoder.output_names


@pytest.mark.parametrize("batched", [False, True])
def test_datasets_of_dicts(encoder, batched):
    data = tf.data.Dataset.from_tensor_slices(
        (FRAME.fillna({COLOUR: ""}).to_dict("list"), FRAME.index)
    )
    data = data.batch(50) if batched else data
    mapped = data.map(encoder, num_parallel_calls=2)
    outputs, labels = next(iter((mapped.unbatch() if batched else mapped).batch(120)))
    equal(outputs, encoder(FRAME))
    equal(labels, FRAME.index)
    assert encoder_of(data, categorical=["区"]).output_names == encoder.output_names


def test_reordered_extra_and_wholly_missing_columns(encoder):
    equal(encoder(FRAME.iloc[:, ::-1].assign(when=pd.Timestamp(0))), encoder(FRAME))
    for missing_value in (None, np.nan, pd.NA):
        blank = pd.DataFrame(missing_value, index=[0], columns=FRAME.columns)
        equal(encoder(blank), [[np.nan, 0, 0, 0, 1, np.nan, 0, 0, 0, 0, 0]])


def both_paths(encoder, frame):
    """The outputs for a frame, checked against those of the traced layer."""
    data = tf.data.Dataset.from_tensors(nntrf.to_inputs(frame, encoder))
    equal(next(iter(data.map(encoder))), encoder(frame))
    return encoder(frame)


def test_unseen_is_zeros_and_missing_is_a_level():
    seen = {
        "text": ["a", "[UNK]", "x\ny", None],
        "code": [1, 2.5, 1, None],
        "flag": [True, None, True, True],
    }
    encoder = pickle.loads(pickle.dumps(encoder_of(seen, categorical=["code"])))
    rows = {
        "text": ["new", None, "[UNK]", "x\ny"],
        "code": [7, None, 1, 2.5],
        "flag": [False, None, True, True],
    }
    expected = [
        [0, 0, 0, 0, 0, 0, 0, 0, 0],
        [0, 0, 0, 1, 0, 0, 1, 0, 1],
        [1, 0, 0, 0, 1, 0, 0, 1, 0],
        [0, 0, 1, 0, 0, 1, 0, 1, 0],
    ]
    equal(both_paths(encoder, rows), expected)


def test_codes_too_large_for_float32_stay_apart():
    encoder = encoder_of({"sku": [100000001, 100000002]}, categorical=["sku"])
    equal(
        both_paths(encoder, {"sku": [100000002.0, 100000003.0, np.nan]}), [[0, 1], [0, 0], [0, 0]]
    )
    equal(next(iter(tf.data.Dataset.from_tensors({"sku": [100000001]}).map(encoder))), [[1, 0]])


def test_a_batch_of_text_that_pandas_read_as_numbers():
    encoder = encoder_of({"doors": ["2", "4", "more"]}, categorical=["doors"])
    equal(encoder({"doors": [4, 2]}), [[0, 1, 0], [1, 0, 0]])


def test_numbers_are_never_one_hot_unless_declared():
    assert encoder_of({"a": [0, 1, 1], "b": [None] * 3}).output_names == ["a", "b"]


REFUSED = {
    "mostly look like numbers.*'low'": [1.5, "low", 2],
    "either way.*decimal=": ["1,500", "2,250"],
    "like numbers.*'01234'": ["01234", "55555"],
    "could be swapped.*dayfirst": ["01/02/2024", "03/04/2024"],
    "dates as text, but 'soon'": ["2024-01-05", "2024-02-11", "soon"],
    "do not fit their format": ["31-Jan-2024", "2024-02-11"],
}


@pytest.mark.parametrize("message", REFUSED)
def test_suspect_text_is_refused_unless_declared(message):
    column = {"c": REFUSED[message]}
    with pytest.raises(ValueError, match=f"Column 'c' .*{message}.*astype"):
        encoder_of(column)
    assert len(encoder_of(column, categorical=["c"]).output_names) == len(set(column["c"]))


def test_other_errors_name_the_column(encoder):
    cases = {
        "'tags' holds lists": lambda: encoder_of(pd.DataFrame({"tags": [[1], [2, 3]]})),
        "`drop` names.*'age'": lambda: encoder_of(FRAME, drop=["age"]),
        "`min_frequency`": lambda: nntrf.TableEncoder(min_frequency=1.5),
        "repeated: 'Age'": lambda: encoder(FRAME[["Age", *FRAME]]),
        "missing: 'Age'": lambda: encoder(FRAME.drop(columns="Age")),
        "'Age' held numbers.*'old'": lambda: encoder(FRAME.assign(Age="old")),
        "'Age' hold infinite": lambda: encoder_of(FRAME.assign(Age=np.inf)),
        "not in `x`: 'age'": lambda: encoder_of(FRAME, categorical=["age"]),
        "list of names": lambda: nntrf.TableEncoder(categorical="Age"),
        "takes named columns": lambda: encoder_of(np.ones((3, 2))),
        "no rows": lambda: encoder_of(FRAME[:0]),
        "not been adapted": lambda: nntrf.TableEncoder()(FRAME),
        "adapt a new": lambda: encoder.adapt(FRAME.assign(**{COLOUR: "pink"})),
        "colour' hold text.*TableEncoder": lambda: nntrf.NNTrfLayer().adapt(FRAME, FRAME["class"]),
    }
    before = encoder(FRAME)
    for message, case in cases.items():
        with pytest.raises(ValueError, match=message):
            case()
    equal(encoder(FRAME), before)


def test_signature_names():
    names = ["a b", "a_b", "año", "Age", "age", "class", "_x", "区", "2nd", "x/y (kg)"]
    expected = [
        "a_b_2",
        "a_b",
        "ano",
        "Age",
        "age_2",
        "class_",
        "x",
        "column_7",
        "column_2nd",
        "x_y_kg",
    ]
    assert signature_names(names) == expected


@given(st.lists(st.text("aA_ 2é区/", max_size=4), unique=True, max_size=12))
def test_signature_names_are_distinct_identifiers(names):
    renamed = signature_names(names)
    assert len({name.lower() for name in renamed}) == len(names)
    assert all(n.isascii() and n.isidentifier() and not keyword.iskeyword(n) for n in renamed)


def test_a_mixed_policy_does_not_round_numbers(mixed_policy):
    close(encoder_of({"a": [123456.0]})({"a": [123457.0]}), [[123457.0]], 0)
    assert keras.config.dtype_policy().name == "mixed_float16"


def test_bins_are_categories():
    encoder = encoder_of(pd.DataFrame({"c": pd.cut([1, 6, 99], [0, 5, 9])}))
    assert encoder.output_names == ["c=(0, 5]", "c=(5, 9]", "c=<missing>"]
    equal(encoder(pd.DataFrame({"c": pd.cut([6], [0, 5, 9])})), [[0, 1, 0]])


def test_warns_of_row_numbers_and_of_text_that_became_numbers():
    with pytest.warns(UserWarning, match="'row' looks like an id"):
        encoder_of(FRAME.assign(row=FRAME.index))
    with pytest.warns(UserWarning, match="'zip' held text.*dtype=str"):
        encoder_of({"zip": ["01234", "?"]}, categorical=["zip"])({"zip": [1234]})


def test_a_file_read_with_the_wrong_separator():
    with pytest.raises(ValueError, match="several columns in one.*sep=';'"):
        encoder_of({"age;city": ["31;Lima", "52;Oslo"]})


def in_graph(encoder, columns):
    """The outputs for raw tensors, as a service or `tf.data` gets them."""
    return next(iter(tf.data.Dataset.from_tensors(columns).map(encoder)))


def test_one_error_lists_every_unclear_column():
    table = {
        "a": ["1,500", "2,500"],
        "fine": ["x", "y"],
        "b": ["1,5", "2.5"],
        "c": ["1/2/2024", "3/4/2024"],
    }
    table = {name: values * 2 + values[:1] for name, values in table.items()}
    with pytest.raises(ValueError) as raised:
        encoder_of(table)
    assert [line.split("'")[1] for line in str(raised.value).splitlines()] == ["a", "b", "c"]


def test_blank_cells_among_numbers_are_missing_values():
    encoder = encoder_of({"paid": ["1.5", " ", "20", ""]})
    equal(both_paths(encoder, {"paid": ["3", " ", None]}), [[3], [np.nan], [np.nan]])
    equal(in_graph(encoder, {"paid": [" 7 ", " "]}), [[7], [np.nan]])
    equal(encoder_of({"paid": ["1.5", "20"]})({"paid": [4.0]}), [[4]])


def test_spellings_are_one_category_unless_declared():
    decomposed = unicodedata.normalize("NFD", "Malmö")
    table = {"c": ["Malmö", "Malmö", "malmö ", decomposed, "Oslo", " "]}
    with pytest.warns(UserWarning, match="'c' has categories that differ only by case"):
        encoder = encoder_of(table)
    assert encoder.output_names == ["c=Malmö", "c=Oslo", "c=<missing>"]
    later = {"c": [decomposed.upper(), "\u00a0OSLO\t", "Oslo\0", "  ", "Bergen"]}
    expected = [[1, 0, 0], [0, 1, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0]]
    equal(both_paths(encoder, later), expected)
    equal(in_graph(encoder, later), expected)
    assert len(encoder_of(table, categorical=["c"]).output_names) == 5


def test_a_category_that_ends_in_nul_is_the_same_in_a_graph():
    table = {"c": ["a\0", "a", "b\0x", "b\0y"]}
    equal(both_paths(encoder_of(table, categorical=["c"]), table), np.eye(4)[[1, 0, 2, 3]])


def test_ids_and_free_text_are_left_out(rng):
    words = rng.choice(list("abcdefgh"), (60, 6))
    table = FRAME.assign(
        user=[f"u-{i}" for i in range(120)],
        zip=[f"{i:05}" for i in range(120)],
        note=[" ".join(row) for row in words] * 2,
    )
    with pytest.warns(UserWarning, match="'user', 'zip', 'note' look like ids or free text"):
        encoder = encoder_of(table, drop=["Age"], max_categories=50)
    assert encoder.dropped == ["Age", "user", "zip", "note"]
    rest = FRAME.drop(columns="Age")
    equal(both_paths(encoder, rest), encoder_of(rest)(rest))
    assert len(encoder_of(table[["user"]], categorical=["user"]).output_names) == 120
    with pytest.raises(ValueError, match="No column"), pytest.warns(UserWarning):
        encoder_of(table[["user"]])


@pytest.mark.parametrize(
    "settings", [{"min_frequency": 3}, {"min_frequency": 0.2}, {"max_categories": 3}]
)
@pytest.mark.parametrize("levels", [list("abcde"), [1, 2, 3, 4, 5]])
def test_rare_and_unseen_values_share_an_output(settings, levels):
    a, b, c, d, new = levels
    seen = {"c": [a] * 5 + [b] * 4 + [c, c, d, None]}
    encoder = pickle.loads(pickle.dumps(encoder_of(seen, categorical=["c"], **settings)))
    assert encoder.output_names == [f"c={a}", f"c={b}", "c=<missing>", "c=<rare>"]
    equal(both_paths(encoder, {"c": [b, c, new, None]}), np.eye(4)[[1, 3, 3, 2]])


def test_a_column_that_was_empty_takes_anything_later():
    encoder = encoder_of({"a": [1.0, 2.0], "note": [None, None]})
    equal(both_paths(encoder, {"a": [1.0], "note": ["late"]}), [[1, np.nan]])


def test_warns_when_nearly_all_values_are_unseen(encoder, recwarn):
    encoder(FRAME[:3].assign(**{COLOUR: "pink"}))
    assert not recwarn.list
    for name, value in {COLOUR: "pink", "区": 77}.items():
        with pytest.warns(UserWarning, match=f"Nearly all values of column '{name}' are unseen"):
            encoder(FRAME.assign(**{name: value}))


BIG = [2**60 + 1, None, 2**60 + 2]
WITH_NULLS = {
    "list": lambda values: {"c": [np.nan if v is None else v for v in values]},
    "nullable": lambda values: pd.DataFrame({"c": pd.array(values)}),
    "categorical": lambda values: pd.DataFrame({"c": pd.Categorical(pd.array(values))}),
    "polars": lambda values: pl.DataFrame({"c": values}),
    "arrow": lambda values: pa.table({"c": values}),
    "arrow dictionary": lambda values: pa.table({"c": pa.array(values).dictionary_encode()}),
    "dictionary in a dict": lambda values: {"c": pa.array(values).dictionary_encode()},
    "dictionary in pandas": lambda values: pa.table(
        {"c": pa.array(values).dictionary_encode()}
    ).to_pandas(types_mapper=pd.ArrowDtype),
}


@pytest.mark.parametrize("values", [BIG, ["a", None, "b"], [3, None, 4]], ids=str)
@pytest.mark.parametrize("form", WITH_NULLS)
def test_a_null_changes_no_other_value(form, values):
    table = WITH_NULLS[form](values)
    encoder = encoder_of(table, categorical=["c"])
    assert encoder.output_names == [f"c={values[0]}", f"c={values[2]}", "c=<missing>"]
    equal(both_paths(encoder, table), np.eye(3)[[0, 2, 1]])


def test_a_categorical_frame_stays_so_inside_a_pydataset():
    frame = FRAME.astype({"区": "category"})

    class Frames(keras.utils.PyDataset):
        num_batches = 3

        def __getitem__(self, index):
            return (frame[index::3],)

    assert encoder_of(Frames()).output_names == encoder_of(frame).output_names


def test_compatibility_characters_are_a_unicode_form():
    table = {"c": ["m\u00b2", "m\u00b2", "m2", "a b", "a b", "a\u00a0b", "\uff41 b"]}
    with pytest.warns(UserWarning, match="Unicode form"):
        encoder = encoder_of(table)
    equal(both_paths(encoder, table), np.eye(2)[[1, 1, 1, 0, 0, 0, 0]])


def test_semicolons_with_decimal_commas_get_a_warning():
    with pytest.warns(UserWarning, match="like a whole header.*sep=';'"):
        encoder_of(pd.read_csv(io.StringIO("town;height\nLima;1,5\nOslo;2,25")))


def test_missing_indicators():
    table = {"full": [1.0, 2.0], "holes": [None, 3.0], "paid": ["$1", " "]}
    encoder = encoder_of(table, missing_indicators=True)
    assert encoder.output_names == ["full", "holes", "holes=<missing>", "paid", "paid=<missing>"]
    equal(both_paths(encoder, table), [[1, np.nan, 1, 1, 0], [2, 3, 0, np.nan, 1]])


def test_an_ordered_categorical_keeps_its_order_with_the_optional_outputs():
    sizes = ["small", "medium", "large"]
    table = pd.DataFrame({"c": pd.Categorical(["large", "small", None, "medium"], sizes, True)})
    assert "c:rank" not in encoder_of(table).output_names
    for frame in (table, pl.from_pandas(table).cast({"c": pl.Enum(sizes)})):
        encoder = encoder_of(frame, text="auto")
        assert encoder.output_names[-1] == "c:rank"
        equal(np.asarray(both_paths(encoder, frame))[:, -1], [2, 0, np.nan, 1])
    unordered = table.astype(str).astype("category")
    assert "c:rank" not in encoder_of(unordered, text="auto").output_names


def make_reviews(num_rows=120):
    rng = np.random.default_rng(0)
    words = ["Good", "bad", "café", "CAFÉ", "very", "not", "too", "slow", "cheap", "old"]
    notes = [f"{', '.join(row)}! ref{i}" for i, row in enumerate(rng.choice(words, (num_rows, 3)))]
    return pd.DataFrame({"note": notes, "user": [f"u{i}" for i in range(num_rows)], "n": 1.0})


@pytest.mark.filterwarnings("ignore:.*look like ids")
@pytest.mark.parametrize("text", ["auto", ["note"]])
def test_words_match_scikit_learn(text):
    table = make_reviews()
    encoder = pickle.loads(pickle.dumps(encoder_of(table, text=text)))
    counter = CountVectorizer(binary=True, min_df=2).fit(table.note)
    assert encoder.dropped == ["user"]
    assert encoder.output_names == [*(f"note:{w}" for w in counter.get_feature_names_out()), "n"]
    later = table[:3].assign(note=["good GOOD unheard", None, "Café."])
    expected = counter.transform(later.note.fillna("")).toarray()
    equal(np.asarray(both_paths(encoder, later))[:, :-1], expected)


def test_text_without_spaces_and_bad_text_settings():
    assert encoder_of({"c": ["很好", "不好"]}, text=["c"]).output_names == ["c:好"]
    with pytest.raises(ValueError, match="no word occurs in two"):
        encoder_of({"c": ["one", "two"]}, text=["c"])
    with pytest.raises(ValueError, match="both name 'c'"):
        nntrf.TableEncoder(text=["c"], categorical=["c"])


@pytest.mark.tensorflow
def test_words_ship_inside_the_model(tmp_path):
    table = make_reviews().drop(columns="user")
    y = table.note.str.contains("bad")
    layers = [nntrf.TableEncoder(text="auto"), nntrf.MLPLayer(2, restarts=1, decay=0.1, seed=0)]
    model = nntrf.adapt_pipeline(layers, table[:90], y[:90], verbose=0)
    model.save(tmp_path / "words.keras")
    model = keras.saving.load_model(tmp_path / "words.keras")
    expected = model.predict(table, verbose=0)
    equal(expected.argmax(axis=1), y)
    model.export(tmp_path / "served", verbose=False)
    served = tf.saved_model.load(tmp_path / "served")
    close(served.serve(nntrf.to_inputs(table, model)), expected)
    for format in ("onnx", "litert"):
        with pytest.raises(ValueError, match="words of its `text=` columns"):
            model.export(tmp_path / "words", format=format)
