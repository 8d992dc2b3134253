"""What a command loads in order to print, and where its output cannot go."""

import subprocess
import sys

import numpy as np

# One process runs them all. The sweep comes last, as it alone needs pandas and xarray.
# Dask, an optional extra, is hidden: where it is installed, xarray imports it for any array, and it imports Jinja.
PRINTING = """
import sys
sys.modules["dask"] = None
from sde_sim.cli import app

def loaded_by(command):
    app(command.split(), standalone_mode=False)
    return {"matplotlib", "jinja2", "pandas", "xarray"} & sys.modules.keys()

for command in ("--help", "bound h.npy", "spectrum h.npy", "validate h.npy --steps 1 --burn-in 1"):
    assert not loaded_by(command), command
assert loaded_by("sweep h.npy --lr 0.1,0.01") == {"pandas", "xarray"}
"""


def test_a_command_that_only_prints_loads_no_library_for_figures_or_reports(tmp_path):
    np.save(tmp_path / "h.npy", [[4.0, 1], [1, 1]])
    child = subprocess.run([sys.executable, "-c", PRINTING], cwd=tmp_path, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
