"""Writing files whole or not at all, and the version stamp of our .npz formats."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from sde_sim.errors import InputError

FORMAT_KEY = "sde_sim_format"


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A temporary path that takes the place of `path` once it is complete."""
    target = Path(path)
    if not target.parent.is_dir():
        raise InputError(f"{target}: the folder {target.parent} does not exist.")
    draft = target.with_name(f".{secrets.token_hex(4)}.{target.name}")
    try:
        yield draft
        with draft.open("rb+") as stream:
            os.fsync(stream.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def write_archive(path: str | os.PathLike[str], kind: str, version: int, arrays: dict[str, Any]) -> None:
    if Path(path).suffix.lower() != ".npz":
        raise InputError(f"A {kind} is saved as .npz, not as {Path(path).name!r}.")
    arrays = arrays | {FORMAT_KEY: f"{kind} {version}"}
    with replacing(path) as draft, draft.open("wb") as stream:
        np.savez(stream, **arrays)


def require_format(stamp: Any, kind: str, version: int) -> None:
    found, _, number = str(stamp).rpartition(" ")
    if found != kind:
        raise InputError(f"it holds a saved {found or 'object of unknown kind'}, not a {kind}.")
    if not number.isdigit() or int(number) > version:
        raise InputError(f"its format has version {number}, and this sde_sim reads up to {version}. Upgrade sde_sim.")
