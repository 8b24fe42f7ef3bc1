"""Redraws the pictures of the README and the manual, by running those pages' own code."""

import contextlib
import os
import re
import shutil
import tempfile
import time
from pathlib import Path

import matplotlib.pyplot as plt
from selenium import webdriver

ROOT = Path(__file__).resolve().parent.parent
IMAGES = ROOT / "docs/images"
# The names of each page's first figures.
PAGES = {
    "README.md": ["digits"],
    "docs/subtypes.md": ["subtypes", "reasons"],
    "docs/tutorial.md": ["tumours"],
    "docs/tables.md": ["trip"],
    "docs/mapping.md": ["reference", "updated"],
}


def run_page(page: str, names: list[str]) -> None:
    blocks = re.findall(
        r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE
    )
    exec("\n".join(blocks), {})
    for name, number in zip(names, plt.get_fignums(), strict=False):
        plt.figure(number).savefig(IMAGES / f"{name}.png", dpi=80)
    plt.close("all")


def photograph(page: Path, name: str) -> None:
    """The page coloured by novelty, with the details of its largest mistake."""
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = [
        "headless",
        "disable-background-networking",
        "disable-component-update",
        "window-size=1200,900",
    ]
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(
        options, webdriver.ChromeService(shutil.which("chromedriver"))
    ) as browser:
        browser.get(page.resolve().as_uri())
        time.sleep(1)
        buttons = browser.find_elements("css selector", "#colorings button")
        next(button for button in buttons if button.text == "novelty").click()
        time.sleep(1)
        browser.find_element("css selector", "#mistakes button").click()
        time.sleep(1)
        browser.save_screenshot(IMAGES / f"{name}.png")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("examples").symlink_to(ROOT / "examples")
        for page, names in PAGES.items():
            run_page(page, names)
        photograph(Path("digits.html"), "explore")
