"""`sde-sim info`."""

import json
import os
import platform
from importlib import metadata
from typing import Annotated, Any

from typer import Option

from sde_sim._support.devices import available_devices, installed
from sde_sim._support.memory import memory_limit
from sde_sim._support.text import summary
from sde_sim._version import __version__
from sde_sim.errors import InputError
from sde_sim.integrate.backends import BACKENDS, open_backend


def info(as_json: Annotated[bool, Option("--json", help="Print JSON alone.")] = False) -> None:
    """Versions, cores, devices and back ends."""
    libraries = ("numpy", "scipy", "numba", "torch", "torchsde", "triton")
    facts: dict[str, Any] = {
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        **{name: _version(name) for name in libraries},
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "memory limit": f"{memory_limit() / 1e9:g} GB",
        "devices": ", ".join(map(_describe, available_devices())) if installed("torch") else "cpu",
        **{f"back end {name}": _state(name) for name in BACKENDS},
    }
    record = {"schema": 1, "version": __version__, **facts}
    print(json.dumps(record, indent=2) if as_json else summary(f"sde-sim {__version__}", facts))


def _version(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return "not installed"


def _describe(device: str) -> str:
    if not device.startswith("cuda"):
        return device
    import torch

    card = torch.cuda.get_device_properties(device)
    return f"{device} ({card.name}, {card.total_memory / 1e9:.0f} GB)"


def _state(backend: str) -> str:
    try:
        return f"ready, on {open_backend(backend, device=None, dtype='float32', threads=None).device}"
    except InputError as error:
        return str(error)
