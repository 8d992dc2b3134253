import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from numba.core import event

EXAMPLES = Path(__file__).parent.parent / "examples"
widgets = pytest.importorskip("ipywidgets")


def ends(control):
    if hasattr(control, "options"):
        values = list(control.options.values() if isinstance(control.options, dict) else control.options)
        return values[0], values[-1]
    if isinstance(control, widgets.FloatLogSlider):
        return 10**control.min, 10**control.max
    return (False, True) if isinstance(control, widgets.Checkbox) else (control.min, control.max)


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.ipynb")), ids=lambda path: path.stem)
def test_every_corner_of_the_sliders_draws_without_compiling(path, tmp_path, monkeypatch):
    cells, names = json.loads(path.read_text("utf-8"))["cells"], {}
    monkeypatch.chdir(tmp_path)
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    exec(code.replace("\nlesson(", "\nshown = lesson("), names)
    *controls, picture = names["shown"].children
    with event.install_recorder("numba:compile") as compiled:
        for corner in itertools.product(*map(ends, controls)):
            assert names["show"](*corner).axes[1].has_data()
        before, controls[0].value = (
            bytes(picture.value),
            next(end for end in ends(controls[0]) if end != controls[0].value),
        )
    assert bytes(picture.value) != before
    assert not compiled.buffer
    assert any("image/png" in output["data"] for cell in cells for output in cell.get("outputs", []))
    if "button" in names:
        names["save_animation"](names["button"])
        assert (tmp_path / "relaxation.gif").stat().st_size > 0


@pytest.fixture
def served(tmp_path):
    pytest.importorskip("voila")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--no-browser", "--Voila.ip=127.0.0.1", f"--port={port}"]
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    with subprocess.Popen([sys.executable, "-m", "voila", EXAMPLES, *options], env=environment) as server:
        try:
            for _ in range(600):
                with socket.socket() as client:
                    if client.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def test_moving_a_slider_in_a_browser_changes_the_figure(request):
    if (
        chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    ) is None:
        pytest.skip("needs Chromium on the PATH")
    api = pytest.importorskip("playwright.sync_api")
    quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    address = request.getfixturevalue("served")
    with api.sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=quiet).new_page()
        page.set_default_timeout(90_000)
        page.goto(f"{address}/voila/render/3_step_size.ipynb")
        figure = page.locator("img.widget-image")
        drawn = "() => document.querySelector('img.widget-image')?.naturalWidth > 0"
        page.wait_for_function(drawn)
        source, pixels = figure.get_attribute("src"), figure.screenshot()
        page.locator(".noUi-target").last.click(position={"x": 20, "y": 2})
        api.expect(figure).not_to_have_attribute("src", source, timeout=60_000)
        page.wait_for_function(drawn)
        assert figure.screenshot() != pixels
        assert "def show" not in page.locator("body").inner_text()
