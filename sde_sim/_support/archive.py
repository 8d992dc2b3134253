"""Writing files whole or not at all, and the version stamp of our .npz formats."""

import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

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


@dataclass(frozen=True)
class Format:
    kind: str
    version: int  # the one that is written; earlier ones are still read

    @property
    def stamp(self) -> str:
        return f"{self.kind} {self.version}"

    def write(self, path: str | os.PathLike[str], arrays: Mapping[str, ArrayLike]) -> None:
        if Path(path).suffix.lower() != ".npz":
            raise InputError(f"A {self.kind} is saved as .npz, not as {Path(path).name!r}.")
        members: dict[str, Any] = {**arrays, FORMAT_KEY: self.stamp}
        with replacing(path) as draft, draft.open("wb") as stream:
            np.savez(stream, **members)

    def version_of(self, stamp: object) -> int:
        """Refuses another kind of file, and a later version."""
        found, _, number = str(stamp).rpartition(" ")
        if found != self.kind:
            raise InputError(f"it holds a saved {found or 'object of unknown kind'}, not a {self.kind}.")
        if not number.isdigit() or int(number) > self.version:
            raise InputError(
                f"its format has version {number}, and this sde_sim reads up to {self.version}. Upgrade sde_sim."
            )
        return int(number)
