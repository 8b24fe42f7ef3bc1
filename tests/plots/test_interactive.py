"""`explore`, as a figure and in a headless browser."""

import os
import pickle
import re
import shutil
import time

import numpy as np
import pandas as pd
import pytest
from helpers import LAYERS, X, Y, close, make_rows, pipeline_of
from sklearn.datasets import make_blobs
from sklearn.model_selection import TimeSeriesSplit

import keras_nntrf as nntrf

NAMES = np.array(["<b>bold</b>", "US$ 5 to US$ 9", "R&amp;D"])
RED = "#d62728"
NOTE = "</script><img src=x onerror=\"document.title='run'\">"


@pytest.fixture(scope="module")
def model():
    return pipeline_of(
        [LAYERS["nonlinear"](), nntrf.KNNLayer("auto")], table(X)[list("abcd")], NAMES[Y]
    )


def table(x):
    return pd.DataFrame(x, columns=list("abcd")).assign(note=NOTE)


def rows_of(figure):
    """The visible markers in the order of drawing, with their colour under each button."""
    parts = []
    for place, trace in enumerate(figure.data):
        if trace.hovertext is not None and trace.marker.opacity:
            buttons = figure.layout.updatemenus[0].buttons
            colors = {button.label: button.args[0]["marker.color"][place] for button in buttons}
            shown = {"x": trace.x, "y": trace.y, "text": trace.hovertext}
            parts.append(pd.DataFrame(shown | {"symbol": trace.marker.symbol} | colors))
    return pd.concat(parts, ignore_index=True)


def line(rows, name):
    """That line of each hover text, in the order of the rows' numbers."""
    found = rows.text.str.extract(rf"row (\d+)</b>.*?<br>{name}: ([^<]*)")
    return found[1].set_axis(found[0].astype(float)).sort_index()


def buttons_of(figure):
    return {button.label: button for button in figure.layout.updatemenus[0].buttons}


def test_the_figure_shows_what_the_model_says(model):
    new, y = make_rows(seed=1)
    rows = rows_of(nntrf.plots.explore(model, table(new), NAMES[y], hover=["a"]))
    close(np.sort(rows[["x", "y"]], axis=0), np.sort(model.embed(table(new)), axis=0))
    close(line(rows, "novelty").astype(float), model.novelty(table(new)), 0.006)
    assert line(rows, "a").astype(float).tolist() == new[:, 0].tolist()
    is_wrong = model.predictor.decode(model(table(new))) != NAMES[y]
    assert (rows.mistakes == RED).sum() == is_wrong.sum() > 0


def test_training_rows_show_their_held_out_errors_in_any_order_and_after_saving(rng):
    frame = pd.DataFrame({"size": X[:, 0], "shop": [f"s{n % 20}" for n in range(120)]})
    y, order = pd.Series(1e-5 * rng.normal(size=120)), rng.permutation(120)[:80]
    steps = [nntrf.TableEncoder(target_encoding=True), LAYERS["nntrf"](), nntrf.KNNLayer(1)]
    model = pickle.loads(pickle.dumps(pipeline_of(steps, frame, y)))
    figure = nntrf.plots.explore(model, frame.iloc[order], y[order])
    errors = (model.held_out_predictions[:, 0] - y)[np.sort(order)]
    close(1e5 * line(rows_of(figure), "error").astype(float), 1e5 * errors, 1e-3)
    assert rows_of(figure).mistakes.nunique() > 20 and rows_of(figure).label.nunique() > 20
    assert "held-out" in figure.layout.annotations[0].text
    ticks = buttons_of(figure)["label"].args[1]["coloraxis.colorbar.ticktext"]
    assert ticks[0].startswith("≤ -0.0000") and ticks[-1].startswith("≥ 0.0000")


def test_the_query_and_mistakes_are_on_top_and_a_far_row_at_the_edge(model):
    new, y = make_rows(60, seed=1)
    rows = rows_of(nntrf.plots.explore(model, table(X), NAMES[Y], query=(table(new), NAMES[y])))
    is_query, is_wrong = rows.text.str.contains("query row"), rows.mistakes == RED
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
        story=" ".join(f"word{number}" for number in range(60)),
    )
    frame.index = ["A-17", "B-4"]
    rows = rows_of(nntrf.plots.explore(model, frame, hover=list(frame)[5:]))
    first, second = sorted(rows.text)
    for part in ("row A-17", "price: 745000<", "customer: 123456789<", "12:30:00+09:00"):
        assert part in first
    assert "price: <i>missing" in second
    assert re.findall(r"word\d+", first) == frame.story.iloc[0].split()
    with pytest.raises(ValueError, match="21 columns, but the box has room for 20"):
        nntrf.plots.explore(model, frame, hover=["a"] * 21)


def test_a_series_of_texts_is_shown():
    notes = pd.Series([f"order {n} was {['late', 'fine'][n % 2]}" for n in range(40)], name="note")
    model = pipeline_of([nntrf.TableEncoder(text="auto"), nntrf.PCALayer(2)], {"text": notes})
    assert line(rows_of(nntrf.plots.explore(model, notes)), "note").tolist() == notes.tolist()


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
    rows = rows_of(nntrf.plots.explore(model, X, y, query=(X, y)))
    is_query, has_error = rows.text.str.contains("query"), rows.text.str.contains("error")
    assert rows.text.str.contains("prediction").all() and has_error[is_query].sum() == 110
    assert has_error[~is_query].sum() == np.isfinite(model.held_out_predictions).sum() < 110


def test_it_shows_what_there_is():
    amounts = pipeline_of([LAYERS["nntrf"](), nntrf.KNNLayer()], X, X[:, 0] + 0.1)
    assert list(buttons_of(nntrf.plots.explore(amounts, X))) == ["prediction", "novelty"]
    assert "mistakes" in buttons_of(nntrf.plots.explore(amounts, X, X[:, 0], hover=[1]))
    plain = pipeline_of([nntrf.PCALayer(1)], X)
    assert list(buttons_of(nntrf.plots.explore(plain, X))) == ["novelty"]
    assert list(buttons_of(nntrf.plots.explore(plain, X, NAMES[Y]))) == ["label", "novelty"]
    with pytest.raises(ValueError, match="not in `x`: 'age'"):
        nntrf.plots.explore(amounts, X, hover=["age"])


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
    for _ in range(300):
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


def opened(browser, figure, folder, width=1000):
    size = {"width": width, "height": 1000, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    figure.write_html(folder / "map.html")
    browser.get((folder / "map.html").as_uri())
    eventually(lambda: texts(browser, ".updatemenu-button"))


def press(browser, label):
    buttons = browser.find_elements("css selector", ".updatemenu-button")
    next(button for button in buttons if button.text == label).click()


@pytest.mark.slow
@pytest.mark.parametrize(("num_rows", "width"), [(120, 390), (5000, 1000)], ids=["svg", "webgl"])
def test_hovering_and_switching_in_a_browser(browser, model, num_rows, width, tmp_path):
    from selenium.webdriver import ActionChains

    x, y = make_rows(num_rows)
    frame = table(x).assign(story="a very long story " * 200)
    figure = nntrf.plots.explore(model, frame, NAMES[y], query=frame[:1], hover=["note", "story"])
    # With the query at the centre, the mouse knows where to go. An equal row lies under it.
    across, up = model.embed(frame[:1])[0]
    figure.update_layout(
        xaxis_range=[across - 0.01, across + 0.01], yaxis_range=[up - 0.01, up + 0.01]
    )
    opened(browser, figure, tmp_path, width)
    area = boxes(browser, ".nsewdrag")[0]
    assert area[2] - area[0] > 0.8 * width
    assert sorted(texts(browser, ".legendtext")) == sorted(NAMES)

    ActionChains(browser).move_to_element(
        browser.find_element("css selector", ".nsewdrag")
    ).perform()
    (shown,) = eventually(lambda: texts(browser, ".hovertext text"))
    for part in ("query row 0", "prediction: ", "confidence: 0.", "note: </script><img", "…"):
        assert part in shown
    before = browser.get_screenshot_as_png()
    press(browser, "mistakes")
    assert eventually(lambda: texts(browser, ".colorbar text")[:2] == ["right", "wrong"])
    assert browser.get_screenshot_as_png() != before
    assert (boxes(browser, ".nsewdrag")[0] == area).all()
    tools = browser.find_elements("css selector", ".modebar-btn")
    assert not any(re.search("Share|Cloud|Studio", t.get_attribute("data-title")) for t in tools)
    assert browser.title != "run"
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0


@pytest.mark.slow
def test_each_of_many_classes_can_be_found_on_a_phone(browser, tmp_path):
    from selenium.webdriver import ActionChains

    x, y = make_blobs(770, centers=77, cluster_std=0.08, random_state=0)
    labels = [f"a long name for kind {number}" for number in y]
    figure = nntrf.plots.explore(pipeline_of([nntrf.PCALayer(2)], x), x, labels)
    opened(browser, figure, tmp_path, width=390)
    assert len(texts(browser, ".legendtext")) == 77
    tags, points = boxes(browser, ".annotation-text")[2:], boxes(browser, ".scatterlayer .point")
    others = np.vstack([tags, points])
    overlap = (tags[:, None, :2] < others[:, 2:]) & (others[:, :2] < tags[:, None, 2:])
    assert len(tags) > 70 and overlap.all(axis=2).sum() == len(tags)  # each with itself

    press(browser, "names")
    assert eventually(lambda: len(texts(browser, ".annotation-text")) == 2)
    entry = browser.find_element("css selector", ".legendtoggle")
    ActionChains(browser).double_click(entry).perform()
    assert eventually(lambda: len(boxes(browser, ".scatterlayer .point")) == 10)
