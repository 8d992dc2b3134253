"""The `sde-sim` program: its list of commands, its handling of errors, and `info`, which describes the installation.

Each command imports its study and its page only when it runs, so that --help is quick.
A command's docstring is its help text, and Typer reads its annotations at run time.
"""

import io
import json
import os
import platform
import sys
from importlib import metadata
from typing import Annotated, Any

from typer import Option, Typer

from sde_sim._support.devices import available_devices, installed
from sde_sim._support.memory import memory_limit
from sde_sim._support.text import summary
from sde_sim._version import __version__
from sde_sim.errors import InputError
from sde_sim.integrate.backends import BACKENDS, open_backend

from .forecast import forecast
from .output import ignoring_closed_pipes, showing_warnings
from .stability import stability
from .sweep import sweep
from .validation import bound, reality, spectrum, validate

# Exit statuses. Those of the verdicts are in `options.STATUS`.
BAD_INPUT = 2
OUR_FAULT = 4


def info(as_json: Annotated[bool, Option("--json", help="Print JSON alone.")] = False) -> None:
    """Versions, cores, devices and back ends."""
    libraries = ("numpy", "scipy", "numba", "torch", "torchsde", "triton")
    facts: dict[str, Any] = {
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        **{name: _installed_version(name) for name in libraries},
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "memory limit": f"{memory_limit() / 1e9:g} GB",
        "devices": ", ".join(map(_describe_device, available_devices())) if installed("torch") else "cpu",
        **{f"back end {name}": _backend_status(name) for name in BACKENDS},
    }
    record = {"schema": 1, "version": __version__, **facts}
    print(json.dumps(record, indent=2) if as_json else summary(f"sde-sim {__version__}", facts))


def _installed_version(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return "not installed"


def _describe_device(device: str) -> str:
    if not device.startswith("cuda"):
        return device
    import torch

    card = torch.cuda.get_device_properties(device)
    return f"{device} ({card.name}, {card.total_memory / 1e9:.0f} GB)"


def _backend_status(backend: str) -> str:
    try:
        return f"ready, on {open_backend(backend, device=None, dtype='float32', threads=None).device}"
    except InputError as error:
        return str(error)


app = Typer(
    help="Where AdamW and Adam+L2 settle near a minimum, and what that means for generalization.",
    epilog="Exit status: 0 agree or done, 1 disagree, 2 bad input, 3 inconclusive, 4 a fault of ours.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (validate, bound, reality, forecast, spectrum, sweep, stability, info):
    app.command()(command)


def main() -> None:
    """Run the command in `sys.argv`, and exit with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with ignoring_closed_pipes():
        _run()


def _run() -> None:
    """Run the command, and show its warnings and errors as single lines."""
    try:
        with showing_warnings():
            app(prog_name="sde-sim")
    except (InputError, OSError, MemoryError) as error:
        print(f"Error: {str(error) or 'out of memory.'}", file=sys.stderr)
        sys.exit(BAD_INPUT)
    except Exception as error:
        if os.environ.get("SDE_SIM_DEBUG"):
            raise
        print(f"A fault in sde-sim: {error!r}. Set SDE_SIM_DEBUG=1 for the traceback.", file=sys.stderr)
        sys.exit(OUR_FAULT)
