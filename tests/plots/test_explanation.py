"""`plots.explanation` draws the numbers of `model.explain`."""

import numpy as np
import pandas as pd
import pytest
from helpers import X, close, make_table, pipeline_of
from matplotlib.colors import to_rgb

import keras_nntrf as nntrf

NOT_MATHS = r"$\frac$"


@pytest.fixture(scope="module")
def table():
    frame, y = make_table()
    frame = frame.replace("red", NOT_MATHS).assign(
        day=pd.date_range("2024-01-01", periods=120).where(frame.index > 0),
        vector=list(X[:, :2]),
    )
    steps = [nntrf.TableEncoder(categorical=["区"]), nntrf.KNNLayer(9, standardize=True)]
    return pipeline_of(steps, frame, np.where(y == "yes", NOT_MATHS, y)), frame


def labels_of(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def test_one_row_gets_bars_and_its_values(table):
    model, frame = table
    ax, row = nntrf.plots.explanation(model, frame[:1], of=NOT_MATHS), frame.iloc[0]
    shares = model.explain(frame[:1], of=NOT_MATHS).iloc[0, :-1]
    close([bar.get_width() for bar in ax.patches], sorted(shares, key=abs, reverse=True))
    shown = {f"{name} = {row[name]}" for name in ("Age", "class", "区")}
    assert shown | {"day = missing", "net income = missing", "vector"} <= set(labels_of(ax))
    assert "day = 2024-01-02" in labels_of(nntrf.plots.explanation(model, frame.iloc[1]))


@pytest.mark.filterwarnings("ignore:Glyph")
def test_many_rows_get_dots_in_the_colours_of_their_values(table):
    model, frame = table
    rows = frame[frame["año/colour"].isin([NOT_MATHS, "green"])][:12]
    ax = nntrf.plots.explanation(model, rows, of=NOT_MATHS)
    ax.figure.canvas.draw()  # which would fail on mathtext
    dots = dict(zip(labels_of(ax), ax.collections, strict=True))
    close(dots["Age"].get_offsets()[:, 0].data, model.explain(rows, of=NOT_MATHS)["Age"].to_numpy())
    is_red = (dots["año/colour"].get_facecolors()[:, :3] == to_rgb("C3")).all(axis=1)
    assert (is_red == (rows["año/colour"] == NOT_MATHS)).all()
    assert {NOT_MATHS, "green"} <= {text.get_text() for text in ax.texts}
    reds = dots["Age"].get_facecolors()[:, 0]
    assert (np.diff(reds[rows["Age"].argsort()]) >= 0).all()


def test_many_rows_share_their_commonest_class(table):
    model, frame = table
    rows = frame.iloc[np.argsort(model.predict(frame)[:, 0])[[-1, 0, 1]]]
    assert "probability of no" in nntrf.plots.explanation(model, rows).get_xlabel()


def test_a_matrix_with_a_numeric_target():
    model = pipeline_of([nntrf.KNNLayer(5)], X, X[:, 1])
    ax = nntrf.plots.explanation(model, X[X[:, 1].argmax()], top=1)
    assert labels_of(ax) == [f"column 1 = {X[:, 1].max():.7g}"]
    assert "the other columns add" in ax.get_xlabel()


def test_bad_arguments(table):
    model, frame = table
    for arguments, keywords, message in [
        ((model.predictor, frame), {}, "must be a pipeline"),
        ((model, frame[:0]), {}, "is empty"),
        ((model, frame), {"top": 0}, "`top`"),
        ((model, frame), {"of": "yes"}, "`of`"),
    ]:
        with pytest.raises(ValueError, match=message):
            nntrf.plots.explanation(*arguments, **keywords)
