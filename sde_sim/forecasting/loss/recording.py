"""What a recorder has seen, and its file, which opens without torch."""

import json
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

import numpy as np

from sde_sim._support import checks as check
from sde_sim._support.archive import Format
from sde_sim._support.checks import Array
from sde_sim.errors import InputError

FORMAT = Format("recording", 1)
EXAMPLE = Path(__file__).parents[2] / "data" / "letter_transformer_recording.npz"
TIME_CONSTANTS = 2.0 ** np.arange(1, 18)  # of the moving averages of the weights, in steps
_ARRAYS = ("rates", "products", "training", "validation")


@dataclass(frozen=True, eq=False, kw_only=True)
class Recording:
    first_step: int  # the steps that the optimizer had taken before
    rates: Array  # the first group's, in each step since
    width: int  # the steps in each row of `products`
    products: Array  # the mean of g·(θ − θ̄), with a column for each time constant
    training: Array  # rows of a step and a loss
    validation: Array
    optimizer: str
    adaptive: bool  # whether the step does not grow with the gradient's scale
    groups_apart: bool  # whether the groups' rates changed their ratios
    missed_weights: bool  # whether some weights began to be trained later

    def save(self, path: str | os.PathLike[str]) -> None:
        settings = {field.name: getattr(self, field.name) for field in fields(self) if field.name not in _ARRAYS}
        FORMAT.write(path, {name: getattr(self, name) for name in _ARRAYS} | {"settings": json.dumps(settings)})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        with FORMAT.opened(path) as (_, arrays):
            recording = cls(**json.loads(str(arrays["settings"])) | {name: arrays[name] for name in _ARRAYS})
            rows = len(recording.rates) // check.count("width", recording.width)
            check.count("first_step", recording.first_step, least=0)
            shapes = recording.products.shape, recording.training.shape[1:], recording.validation.shape[1:]
            if shapes != ((rows, len(TIME_CONSTANTS)), (2,), (2,)) or not np.isfinite(recording.products).all():
                raise InputError("its arrays do not fit each other, so it is damaged.")
            return recording
