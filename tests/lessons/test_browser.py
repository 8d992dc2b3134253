"""The lessons as a student meets them: served as by `make demos`, in Chromium. `make validation` runs these tests."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from PIL import Image

pytest.importorskip("voila")
api = pytest.importorskip("playwright.sync_api")

pytestmark = pytest.mark.validation

EXAMPLES = Path(__file__).parents[2] / "examples"
PATHS = sorted(EXAMPLES.glob("[1-9]_*.ipynb"))
TIMEOUT_MS = 90_000
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def server():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--no-browser", "--Voila.ip=127.0.0.1", f"--port={port}"]
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    with subprocess.Popen([sys.executable, "-m", "sde_sim._lessons", EXAMPLES, *options], env=environment) as process:
        try:
            for _ in range(600):
                with socket.socket() as client:
                    if client.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield process, f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def address():
    with server() as (_, url):
        yield url


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if chromium is None:
        pytest.skip("needs Chromium on the PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@pytest.fixture
def page(browser):
    with browser.new_page() as opened:
        opened.set_default_timeout(TIMEOUT_MS)
        yield opened


def wait_until(page, state):
    page.locator(f'.lesson[data-state="{state}"]').wait_for()


def drag(page, slider, *, to):
    """Drag to the left or right edge of the window, which is past that end of the slider."""
    slider.locator(".noUi-handle").hover()
    height = slider.locator(".noUi-handle").bounding_box()["y"] + 5
    page.mouse.down()
    page.mouse.move(0 if to == "left" else page.viewport_size["width"] - 1, height)
    page.mouse.up()


def reset(page, opening):
    """Reset the sliders and wait for it. The button acts through the kernel, so the old picture stays for a moment."""
    page.get_by_text("Reset the sliders", exact=True).click()
    api.expect(page.locator(".lesson-panels")).to_have_attribute("data-stops", opening, timeout=TIMEOUT_MS)
    wait_until(page, "current")


def is_fully_visible(element, width):
    box = element.bounding_box()
    unclipped = element.evaluate("element => element.scrollWidth <= element.clientWidth + 1")
    return unclipped and 0 <= box["x"] < box["x"] + box["width"] <= width


@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_every_slider_goes_to_both_ends_with_its_value_in_view(page, browser, address, path):
    page.goto(f"{address}/voila/render/{path.name}")
    wait_until(page, "current")
    opening = page.locator(".lesson-panels").get_attribute("data-stops")
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 900})
        for slider in page.locator(".lesson .widget-hslider").all():
            shown = set()
            for end, attribute in (("left", "aria-valuemin"), ("right", "aria-valuemax")):
                drag(page, slider, to=end)
                handle = slider.locator(".noUi-handle")
                api.expect(handle).to_have_attribute("aria-valuenow", handle.get_attribute(attribute))
                wait_until(page, "current")  # an error in the kernel would leave it redrawing
                assert is_fully_visible(slider.locator(".widget-readout"), width)
                shown.add(
                    page.locator(".lesson-panels").evaluate("box => [...box.children].map(img => img.src).join()")
                )
            assert len(shown) == 2
            reset(page, opening)
        panels = page.locator(".lesson-panels img").all()
        assert all(is_fully_visible(element, width) for element in [*panels, *page.locator(".lesson td").all()])
        assert min(panel.bounding_box()["width"] for panel in panels) > 330
    text = page.locator("body").inner_text()
    assert [word for word in ("Traceback", "Error", "Warning", "def show") if word in text] == []


def test_a_student_starts_downloads_an_animation_and_loses_the_server(page, browser):
    before = sorted(EXAMPLES.iterdir())
    with server() as (process, address):
        page.goto(address)
        page.get_by_role("link", name="A cloud relaxes").click()
        wait_until(page, "current")
        page.get_by_text("Make the animation").click()
        with page.expect_download() as download:
            page.get_by_text("Download relaxation.gif").click()
        assert Image.open(download.value.path()).n_frames > 5
        assert sorted(EXAMPLES.iterdir()) == before
        process.terminate()
        wait_until(page, "stopped")
        assert float(page.locator(".lesson-panels img").first.evaluate("img => getComputedStyle(img).opacity")) < 0.5
