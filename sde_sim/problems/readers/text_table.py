"""The numbers in a grid of text."""

import math
import re
from array import array
from itertools import islice

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.errors import InputError

from .text_cells import Line, number_in, split
from .text_grid import Grid

_BATCH_CELLS = 4096
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


class Table:
    """A cell that is not a number is NaN in `values`, and an error only if its column is taken."""

    def __init__(self, grid: Grid) -> None:
        self._delimiter = grid.delimiter
        self._width = grid.width
        self._faults: dict[int, tuple[int, str]] = {}  # by column: the first bad line, and what is wrong there
        self._save_steps: dict[str, tuple[int, str]] = {}  # for "." and ",": the first line and cell that have it
        self._comma_is_decimal = grid.delimiter == ";"
        numbers = array("d")  # grows in place, where joining batches would need the memory twice
        while batch := list(islice(grid.lines, 1 + _BATCH_CELLS // grid.width)):
            numbers.frombytes(self._read_batch(batch).tobytes())
        self._refuse_ambiguous_marks()
        self.values: Array = np.frombuffer(numbers).reshape(-1, grid.width)

    def take(self, first_row: int, columns: range) -> Array:
        faults = [(line, column, cause) for column, (line, cause) in self._faults.items() if column in columns]
        if faults:
            line, column, cause = min(faults)
            raise InputError(f"line {line}, column {column + 1}: {cause}.")
        return self.values[first_row:, columns.start : columns.stop]

    def column(self, first_row: int, index: int) -> Array:
        return self.take(first_row, range(index, index + 1))[:, 0]

    def _read_batch(self, batch: list[Line]) -> Array:
        """NumPy reads lines of nothing but finite numbers. It decides nothing: all else goes to `_read_line`."""
        texts = [text.rstrip(self._delimiter) for _, text in batch]
        try:
            values = np.loadtxt(texts, delimiter=self._delimiter, comments=None, ndmin=2)
        except ValueError:
            values = np.empty(0)
        if values.shape != (len(batch), self._width) or not np.isfinite(values).all():
            return np.array([self._read_line(*line) for line in batch])
        for number, text in batch:
            if "." in self._save_steps:
                break
            if "." in text:
                self._read_line(number, text)  # to note where the first decimal point is
        return values

    def _read_line(self, line: int, text: str) -> list[float]:
        cells = split(text, self._delimiter)
        if len(cells) > self._width:
            raise InputError(f"line {line}: it has {len(cells)} cells, where the other rows have {self._width}.")
        cells += [""] * (self._width - len(cells))
        return [self._read_cell(line, column, cell.strip()) for column, cell in enumerate(cells)]

    def _read_cell(self, line: int, column: int, cell: str) -> float:
        value = number_in(cell, self._delimiter)
        if not math.isfinite(value):
            if column not in self._faults:
                self._faults[column] = line, f"{cell[:40]!r} is not a finite number" if cell else "the cell is empty"
            return value
        if "." in cell:
            self._save_steps.setdefault(".", (line, cell))
        if "," in cell:
            self._save_steps.setdefault(",", (line, cell))
            self._comma_is_decimal = self._comma_is_decimal or not _THOUSANDS.fullmatch(cell)
        return value

    def _refuse_ambiguous_marks(self) -> None:
        if len(self._save_steps) == 2:
            (line, cell), (other_line, other_cell) = sorted(self._save_steps.values())
            raise InputError(
                f"line {line} has {cell!r} and line {other_line} has {other_cell!r}, so a comma or a point may be a "
                "thousands separator. Use one decimal mark and no separators."
            )
        if "," in self._save_steps and not self._comma_is_decimal:
            line, cell = self._save_steps[","]
            raise InputError(f"line {line}: the comma in {cell!r} may mark decimals or thousands. Use decimal points.")
