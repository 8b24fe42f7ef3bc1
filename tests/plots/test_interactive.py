"""`explore`, as a figure and in a headless browser."""

import copy
import html
import io
import json
import os
import pickle
import re
import shutil
import time

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import LAYERS, X, Y, close, make_rows, pipeline_of
from sklearn.datasets import make_blobs
from sklearn.model_selection import TimeSeriesSplit

import keras_nntrf as nntrf

NAMES = np.array(["<b>bold</b>", "US$ 5 to US$ 9", "R&amp;D"])
NOTE = "<!--<script></script><img src=x onerror=\"document.title='run'\"> $plot"
CHINESE = "送餐很快但是菜已经凉了" * 12


@pytest.fixture(scope="module")
def model():
    return pipeline_of([LAYERS["nntrf"](), nntrf.KNNLayer(5)], table(X)[list("abcd")], NAMES[Y])


def table(x):
    return pd.DataFrame(x, columns=list("abcd")).assign(note=NOTE)


def page_of(figure):
    return json.loads(figure.layout.meta)


def rows_of(figure):
    """The rows in the order of drawing, with their details and their entry in each legend."""
    page, trace = page_of(figure), figure.data[0]
    rows = pd.DataFrame(dict(page["fields"]) | {"x": trace.x, "y": trace.y})
    for name, coloring in page["colorings"].items():
        rows[f"by_{name}"] = np.array(coloring["names"])[coloring["codes"]]
    return rows.assign(symbol=trace.marker.symbol)


def in_order(figure):
    """The rows of `x` and then of the query, by their numbers."""
    rows = rows_of(figure)
    numbers = rows.row.str.split().str[-1].astype(int)
    return rows.iloc[np.lexsort((numbers, rows.row.str.startswith("query")))]


def test_the_figure_shows_what_the_model_says(model):
    new, y = make_rows(seed=1)
    figure = nntrf.plots.explore(model, table(new), NAMES[y], hover=["a"])
    rows = in_order(figure)
    close(rows[["x", "y"]].to_numpy(), model.embed(table(new)))
    close(rows.novelty.astype(float), model.novelty(table(new)), 0.006)
    assert rows.a.astype(float).tolist() == new[:, 0].tolist()
    predicted = model.predictor.decode(model(table(new)))
    assert rows.by_prediction.tolist() == list(predicted)
    assert (rows.by_mistakes == "wrong").tolist() == list(predicted != NAMES[y])
    worst = rows.loc[page_of(figure)["mistakes"]]
    assert len(worst) == (predicted != NAMES[y]).sum() > 0
    assert worst.confidence.is_monotonic_decreasing and (worst.label != worst.prediction).all()
    tooltips = "".join(figure.data[0].hovertext)
    assert "label: &lt;b&gt;bold" in tooltips and "$" not in tooltips


def test_training_rows_show_their_held_out_errors_in_any_order_and_after_saving(rng):
    frame = pd.DataFrame({"size": X[:, 0], "shop": [f"s{n % 20}" for n in range(120)]})
    y, order = pd.Series(1e-5 * rng.normal(size=120)), rng.permutation(120)[:80]
    steps = [nntrf.TableEncoder(target_encoding=True), LAYERS["nntrf"](), nntrf.KNNLayer(1)]
    model = pickle.loads(pickle.dumps(pipeline_of(steps, frame, y)))
    figure = nntrf.plots.explore(model, frame.iloc[order], y[order])
    rows, errors = in_order(figure), (model.held_out_predictions[:, 0] - y)[np.sort(order)]
    close(1e5 * rows.error.astype(float), 1e5 * errors, 1e-3)
    listed = rows.row[page_of(figure)["mistakes"][:10]].tolist()
    assert listed == [f"row {number}" for number in errors.abs().nlargest(10).index]

    assert rows.by_label.nunique() == 10 and rows.by_mistakes.nunique() >= 7
    for values, entries in [(y[np.sort(order)], rows.by_label), (errors, rows.by_mistakes)]:
        ranges = entries.str.replace("below", "-inf to").str.replace("or more", "to inf")
        low, high = ranges.str.split(" to ", expand=True).to_numpy(float).T
        assert ((low <= values) & (values < high)).all()


def test_the_query_and_mistakes_are_on_top_and_a_far_row_at_the_edge(model):
    new, y = make_rows(60, seed=1)
    rows = rows_of(nntrf.plots.explore(model, table(X), NAMES[Y], query=(table(new), NAMES[y])))
    is_query, is_wrong = rows.symbol == "diamond", rows.by_mistakes == "wrong"
    assert is_query.sum() == 60 and (is_query & is_wrong).any()
    assert rows.index[~is_query & ~is_wrong].max() < rows.index[is_query | is_wrong].min()

    linear = pipeline_of([nntrf.PCALayer(2)], X)
    far = rows_of(nntrf.plots.explore(linear, X, query=1e4 * X[:1]))
    assert far.symbol.tolist().count("x") == 1 and np.ptp(far.x) < 1.2 * np.ptp(linear(X)[:, 0])


def test_values_are_shown_as_they_are(model):
    frame = table(X[:2]).assign(
        price=[745000.0, np.nan],
        customer=[123456789, 1],
        at=pd.date_range("2024-06-01 12:30", periods=2, tz="Asia/Tokyo"),
        story=" ".join(f"word{number}" for number in range(600)),
    )
    frame.index = ["A-17", "B-4"]
    rows = rows_of(nntrf.plots.explore(model, frame, hover=frame.columns[5:])).set_index("row")
    shown = ["745000", "123456789", "2024-06-01 12:30:00+09:00", frame.story.iloc[0]]
    assert rows.loc["row A-17", frame.columns[5:]].tolist() == shown
    assert rows.price["row B-4"] == ""


@pytest.mark.parametrize(
    "hover",
    [
        "note",
        np.array(["note"]),
        pd.Series([NOTE] * 3, name="note"),
        pl.Series("note", [NOTE] * 3),
        pd.DataFrame({"other": 1, "note": [NOTE] * 3}),
        pl.DataFrame({"note": [NOTE] * 3}),
    ],
    ids=lambda hover: type(hover).__name__,
)
def test_hover_names_columns_or_holds_them(model, hover):
    assert (
        rows_of(nntrf.plots.explore(model, table(X[:3]), hover=hover)).note.tolist() == [NOTE] * 3
    )


def test_further_columns_must_match_the_rows(model):
    frame, words = table(X[:4]), pd.Series(list("wxyz"))

    def shown(hover, x=frame[:3], query=frame[3:]):
        return in_order(nntrf.plots.explore(model, x, query=query, hover=hover)).hover

    assert shown(words).tolist() == list("wxyz")
    assert shown(words[:3]).fillna("none").tolist() == ["w", "x", "y", "none"]
    with pytest.raises(ValueError, match="has 2 rows, but `x` has 3, or 4 with the query"):
        shown(words[:2])
    with pytest.raises(ValueError, match="not in `x`: 'w'.* as a Series"):
        shown(words.to_numpy())
    with pytest.warns(UserWarning, match="different orders"):
        shown(words, frame[1:], frame[:1])


def test_a_series_of_texts_is_shown():
    notes = pd.Series([f"order {n} was {['late', 'fine'][n % 2]}" for n in range(40)], name="note")
    model = pipeline_of([nntrf.TableEncoder(text="auto"), nntrf.PCALayer(2)], {"text": notes})
    assert in_order(nntrf.plots.explore(model, notes)).note.tolist() == notes.tolist()


def test_labels_are_never_misread_in_silence():
    model = pipeline_of([LAYERS["nntrf"](), nntrf.KNNLayer()], table(X)[list("abcd")], Y)
    as_texts, as_given = (
        rows_of(nntrf.plots.explore(model, table(X), y)) for y in (Y.astype(str), Y)
    )
    pd.testing.assert_frame_equal(as_texts, as_given)
    with pytest.raises(ValueError, match="the model's classes are 0, 1, 2"):
        nntrf.plots.explore(model, table(X), NAMES[Y])
    with pytest.warns(UserWarning, match="different orders"):
        nntrf.plots.explore(model, table(X), pd.Series(Y)[::-1])


def test_only_honest_errors_are_shown_and_labels_can_be_missing():
    y, weights = np.where(np.arange(120) < 10, np.nan, X[:, 0] + 0.5), np.arange(120) >= 10
    model = pipeline_of(
        [LAYERS["nntrf"](), nntrf.KNNLayer()], X, y, sample_weight=weights, cv=TimeSeriesSplit(2)
    )
    figure = nntrf.plots.explore(model, X, y, query=(X, y))
    rows, is_held = in_order(figure), np.isfinite(model.held_out_predictions[:, 0])
    assert rows.prediction.notna().all() and rows.error[120:].notna().sum() == 110
    assert rows.error[:120].notna().tolist() == list(is_held) and is_held.sum() < 110
    assert (rows.symbol[:120] == "circle-open").tolist() == list(~is_held)
    assert figure.data[0].marker.line.width[rows.index[rows.symbol == "circle-open"]].all()
    notes = page_of(figure)["notes"]
    assert notes[0].startswith(f"{is_held.sum()} of 120 training") and "○ not held out" in notes


def test_it_shows_what_there_is():
    def buttons(*args, **kwargs):
        return list(page_of(nntrf.plots.explore(*args, **kwargs))["colorings"])

    amounts = pipeline_of([LAYERS["nntrf"](), nntrf.KNNLayer()], X, X[:, 0] + 0.1)
    assert buttons(amounts, X) == ["prediction", "novelty"]
    assert "mistakes" in buttons(amounts, X[:1], X[:1, 0], hover=[1])
    plain = pipeline_of([nntrf.PCALayer(1)], X)
    assert buttons(plain, X, query=X) == ["novelty", "source"]
    assert buttons(plain, X, NAMES[Y]) == ["label", "novelty"]


def test_copies_and_notebooks_get_the_same_page(model):
    figure = nntrf.plots.explore(model, table(X), NAMES[Y]).update_layout(title="R&D")
    page = figure.to_html(include_plotlyjs=False, div_id="plot")
    assert "<title>R&amp;D</title>" in page and "<img" not in page
    for other in (copy.deepcopy(figure), pickle.loads(pickle.dumps(figure))):
        other.write_html(file := io.StringIO(), include_plotlyjs=False, div_id="plot")
        assert page_of(other) == page_of(figure) and len(file.getvalue()) == len(page)
    framed = re.fullmatch('<iframe .* srcdoc="([^"]*)"></iframe>', figure._repr_html_())
    assert html.unescape(framed[1]).startswith(page[:500])


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = program
    flags = "headless disable-background-networking disable-component-update disable-sync "
    flags += "no-first-run disable-quic enable-unsafe-swiftshader window-size=1100,850"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " no-sandbox"  # or Chromium does not start as root
    for flag in flags.split():
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as started:
        yield started


def eventually(find):
    """What `find` gives, once the page has drawn it."""
    for _ in range(100):
        if found := find():
            return found
        time.sleep(0.1)
    raise TimeoutError


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
    return browser.execute_script(script, selector)


def boxes(browser, selector):
    """The left, top, right and bottom of each element."""
    script = """return [...document.querySelectorAll(arguments[0])]
        .map(e => e.getBoundingClientRect()).map(b => [b.left, b.top, b.right, b.bottom])"""
    return np.array(browser.execute_script(script, selector))


def resize(browser, width):
    """Emulate a screen. A narrow one is a phone's, which needs the viewport tag and is touched."""
    size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 700}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    browser.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": width < 700})


def open_page(browser, figure, folder, width):
    resize(browser, width)
    figure.write_html(folder / "map.html")
    browser.get((folder / "map.html").as_uri())
    eventually(lambda: texts(browser, "#entries li") and texts(browser, ".nsewdrag"))
    settle(browser)


def settle(browser):
    """Wait until the plot has the size of its frame."""
    eventually(lambda: np.allclose(*boxes(browser, "#map, .nsewdrag"), atol=1))


def find(browser, selector):
    return browser.find_element("css selector", selector)


def press(browser, label):
    browser.find_element("xpath", f"//button[.='{label}']").click()


def tap(browser, place):
    for kind, points in [("touchStart", [{"x": place[0], "y": place[1]}]), ("touchEnd", [])]:
        browser.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})


def centers(browser, selector):
    return boxes(browser, selector).reshape(-1, 2, 2).mean(axis=1)


def num_drawn(browser):
    return len(boxes(browser, ".scatterlayer .point"))


def zoom(browser, across, up):
    script = "Plotly.relayout(document.querySelector('.js-plotly-plot'), arguments[0])"
    browser.execute_script(script, {"xaxis.range": list(across), "yaxis.range": list(up)})


@pytest.mark.slow
@pytest.mark.parametrize("num_rows", [120, 3001], ids=["svg", "webgl"])
def test_a_tap_on_a_phone_shows_a_row_as_text(browser, model, num_rows, tmp_path):
    x, y = make_rows(num_rows)
    frame = table(x)
    query = frame[:1].assign(note=NOTE + CHINESE)
    figure = nntrf.plots.explore(model, frame, NAMES[y], query=query, hover=["note"])
    # With the query at the centre, the finger knows where to go. An equal row lies under it.
    across, up = model.embed(query).T + np.array([-0.01, 0.01])
    figure.update_layout(xaxis_range=across, yaxis_range=up, title=NOTE)
    open_page(browser, figure, tmp_path, 390)
    assert texts(browser, "#entries span") == [*sorted(NAMES), "no label"]

    if num_rows > 120:  # a tap works with either tool
        find(browser, "[data-title=Pan]").click()
    tap(browser, centers(browser, "#map")[0])
    assert eventually(lambda: texts(browser, "#details h2")) == ["query row 0"]
    assert texts(browser, "#details p")[-1] == f"note: {NOTE}{CHINESE}"
    assert boxes(browser, "#details *, #legend *, header *")[:, 2].max() <= 390
    tools = browser.find_elements("css selector", ".modebar-btn")
    assert not any(re.search("Share|Cloud|Studio", t.get_attribute("data-title")) for t in tools)
    assert browser.title == NOTE and not texts(browser, "img")
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0


@pytest.mark.slow
def test_each_of_many_classes_can_be_found_at_any_width(browser, tmp_path):
    x, y = make_blobs(385, centers=77, cluster_std=0.05, random_state=0)
    labels = np.array([f"a_name_that_is_too_long_for_one_line_of_kind_{n:02}" for n in y])
    x[np.flatnonzero(y == 76)[:2]] *= -1  # so that the class's mean is far from all its rows
    figure = nntrf.plots.explore(pipeline_of([nntrf.PCALayer(2)], x), x, labels)
    open_page(browser, figure, tmp_path, 1280)
    assert texts(browser, "#entries span") == sorted(set(labels))
    for width in (1280, 768, 390, 320):
        resize(browser, width)
        settle(browser)
        tags, (frame,) = boxes(browser, "#names span"), boxes(browser, "#map")
        overlap = (tags[:, None, :2] < tags[:, 2:]) & (tags[:, :2] < tags[:, None, 2:])
        assert overlap.all(axis=2).sum() == len(tags) > 5  # each with itself
        assert (tags[:, :2] > frame[:2] - 1).all() and (tags[:, 2:] < frame[2:] + 1).all()

        find(browser, "#entries li:last-child button").click()
        assert num_drawn(browser) == 5 and texts(browser, "#names span") == [max(labels)]
        (tag,), points = boxes(browser, "#names span"), centers(browser, ".scatterlayer .point")
        assert ((points > tag[:2] - 12) & (points < tag[2:] + 12)).all(axis=1).sum() == 3
        press(browser, "Show all")

    # By keyboard: search, show the matches, and hide the first of them.
    find(browser, "#search").send_keys("KIND 7\t \t ")
    assert num_drawn(browser) == 5 * len(range(71, 77))
    rows = rows_of(figure).query("label.str.endswith('73')")
    zoom(browser, rows.x.mean() + np.array([-0.1, 0.1]), rows.y.mean() + np.array([-0.1, 0.1]))
    assert texts(browser, "#names span") == [rows.label.iloc[0]]


@pytest.mark.slow
def test_a_mistake_is_found_on_the_map_and_the_legend_hides_by_colour(browser, model, tmp_path):
    from selenium.webdriver import ActionChains

    x, y = make_rows(seed=1)
    is_wrong = model.predictor.decode(model(table(x))) != NAMES[y]
    open_page(browser, nntrf.plots.explore(model, table(x), NAMES[y]), tmp_path, 1000)
    points = browser.find_elements("css selector", ".scatterlayer .point")
    ActionChains(browser, duration=0).move_to_element(points[-1]).perform()
    assert texts(browser, "#details h2")
    press(browser, "mistakes")
    assert texts(browser, "#entries span") == ["right", "wrong"]
    find(browser, "#entries input").click()
    assert num_drawn(browser) == len(texts(browser, "#mistakes li")) == is_wrong.sum()

    zoom(browser, [100, 100.001], [100, 100.001])
    find(browser, "#mistakes li:last-child button").click()
    (title,) = texts(browser, "#details h2")
    assert is_wrong[int(title.split()[1])] and texts(browser, "#mistakes li")[-1].startswith(title)
    ring = centers(browser, "#ring")
    close(ring, centers(browser, "#map"), 0.01)
    assert np.abs(centers(browser, ".scatterlayer .point") - ring).max(axis=1).min() < 1
