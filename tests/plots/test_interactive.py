"""`explore`, as a figure and in a headless browser."""

import os
import shutil
import time

import numpy as np
import pandas as pd
import pytest
from helpers import LAYERS, X, Y, close, make_rows, pipeline_of

import keras_nntrf as nntrf

NAMES = np.array(["<b>bold</b>", "US$ 5 to US$ 9", "R&amp;D"])
NOTE = "</script><img src=x onerror=\"document.title='run'\">"


@pytest.fixture(scope="module")
def model():
    return pipeline_of(
        [LAYERS["nonlinear"](), nntrf.KNNLayer("auto")], table(X)[list("abcd")], NAMES[Y]
    )


def table(x):
    return pd.DataFrame(x, columns=list("abcd")).assign(note=NOTE)


def colors(figure):
    return {b.label: b.args[0]["marker.color"] for b in figure.layout.updatemenus[0].buttons}


def test_the_figure_shows_what_the_model_says(model):
    query = table(X[:5] + 9)
    figure = nntrf.plots.explore(model, table(X), NAMES[Y], query=query, hover=["a"])
    close(np.sort(np.c_[figure.data[1].x, figure.data[1].y]), np.sort(model.embed(query)))
    found = colors(figure)
    assert list(found) == ["label", "prediction", "mistakes", "novelty"]
    close(found["novelty"][1], model.novelty(query), 1e-3)
    close(found["mistakes"][0], 1 * (model.predictor.decode(model(table(X))) != NAMES[Y]))
    assert figure.data[0].hovertext[7].endswith(f"a: {X[7, 0]:.7g}")
    assert len(figure.layout.annotations) == 3


def test_it_shows_what_there_is():
    amounts = pipeline_of([LAYERS["nntrf"](), nntrf.KNNLayer()], X, X[:, 0] + 0.1)
    assert list(colors(nntrf.plots.explore(amounts, X))) == ["prediction", "novelty"]
    assert "mistakes" in colors(nntrf.plots.explore(amounts, X, X[:, 0], hover=[1]))
    assert list(colors(nntrf.plots.explore(pipeline_of([nntrf.PCALayer(1)], X), X))) == ["novelty"]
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


@pytest.mark.slow
@pytest.mark.parametrize("num_rows", [120, 5000], ids=["svg", "webgl"])
def test_hovering_and_switching_in_a_browser(browser, model, num_rows, tmp_path):
    from selenium.webdriver import ActionChains

    x, y = make_rows(num_rows)
    figure = nntrf.plots.explore(model, table(x), NAMES[y], query=table(X[:3] + 9))
    # With the first row at the centre, the mouse knows where to go.
    (across, up), reach = (figure.data[0].x[0], figure.data[0].y[0]), np.ptp(figure.data[0].x)
    figure.update_layout(
        xaxis_range=[across - reach, across + reach], yaxis_range=[up - reach, up + reach]
    )
    figure.write_html(tmp_path / "map.html")
    browser.get((tmp_path / "map.html").as_uri())
    assert sorted(eventually(lambda: texts(browser, ".annotation-text"))) == sorted(NAMES)

    ActionChains(browser).move_to_element(
        browser.find_element("css selector", ".nsewdrag")
    ).perform()
    (shown,) = eventually(lambda: texts(browser, ".hovertext text"))
    for part in ("label: ", "prediction: ", "confidence: 0.", "novelty: ", f"note: {NOTE}"):
        assert part in shown
    before = browser.get_screenshot_as_png()
    buttons = browser.find_elements("css selector", ".updatemenu-button")
    next(button for button in buttons if button.text == "mistakes").click()
    assert eventually(lambda: texts(browser, ".colorbar text")[:2] == ["right", "wrong"])
    assert browser.get_screenshot_as_png() != before
    assert browser.title != "run"
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
