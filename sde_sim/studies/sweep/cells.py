"""The cells that take real work: what identifies one, and how a worker computes it."""

import hashlib
import json
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from sde_sim.analysis.pac_bayes.kl_estimation import kl_curve
from sde_sim.analysis.run_sums import trace_and_loss
from sde_sim.analysis.verdict.comparison import compare
from sde_sim.errors import TooFewSamplesError
from sde_sim.laws.gaussian import Gaussian
from sde_sim.models import MODELS, predict, sde
from sde_sim.optimizers import Optimizer
from sde_sim.problems import Quadratic
from sde_sim.simulation import Run, run_optimizer, simulate

from .closed_forms import law_sums

Record = dict[str, Any]


def fingerprint(problem: Quadratic) -> str:
    digest = hashlib.sha256()
    for name, part in sorted(problem._stored().items()):
        array = np.ascontiguousarray(part)
        digest.update(f"{name}{array.shape}".encode())
        digest.update(array.view(np.uint8).data)
    return digest.hexdigest()


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()


@dataclass(frozen=True)
class Cell:
    """A closed form, or with `measure` a run. Its key and seed come from its parameters, never from its place."""

    problem: str  # its fingerprint
    optimizer: Optimizer
    model: str
    noise: str | None
    measure: str | None = None  # "sde" or "optimizer"
    options: tuple[tuple[str, Any], ...] = ()
    root_seed: int = 0

    @property
    def _subject(self) -> list[Any]:
        return [self.problem, self.optimizer.name, self.optimizer._identity(), self.noise]

    @property
    def key(self) -> str:
        return _digest(self._subject, self.model, self.measure, dict(self.options), self.root_seed)[:32]

    @property
    def run_key(self) -> str:
        """Cells that differ only in what they compare a run with share that run."""
        options = {name: value for name, value in self.options if name != "tolerance"}
        model = None if self.measure == "optimizer" else self.model
        return _digest(self._subject, model, self.measure, options, self.root_seed)

    @property
    def seed(self) -> int:
        return int(self.run_key[:8], 16) >> 1  # netCDF's integers have 31 bits


def compute(problems: dict[str, Quadratic], cells: list[Cell]) -> list[Record]:
    """The cells share a run. One thread each makes the numbers the same on any pool, and fills it without crowding."""
    from sde_sim._support.blas import single_threaded_blas

    problem, first = problems[cells[0].problem], cells[0]
    try:
        with single_threaded_blas():
            if first.measure is None:
                return [_closed_form(problem, first)]
            run = _run(problem, first)
            measured = _measurements(problem, run)
            return [measured | _verdict(problem, cell, run) for cell in cells]
    except (ValueError, ArithmeticError, MemoryError) as error:
        return [{"failure": str(error) or repr(error)}] * len(cells)


def cell_law(problem: Quadratic, cell: Cell) -> Gaussian:
    if cell.model == "predict":
        return predict(problem._with_noise(cell.noise or "problem"), cell.optimizer)
    if not MODELS[cell.model].linear:
        raise ValueError(f'The "{cell.model}" model has no closed form. simulate=True measures it.')
    law: Gaussian = sde(problem, cell.optimizer, model=cell.model, noise=cell.noise).stationary()
    return law


def _closed_form(problem: Quadratic, cell: Cell) -> Record:
    law, model = cell_law(problem, cell), "self-consistent" if cell.model == "predict" else cell.model
    return law_sums(problem, law, sde(problem, cell.optimizer, model=model, noise=cell.noise).relaxation_times.max())


def _run(problem: Quadratic, cell: Cell) -> Run:
    ignored = ("tolerance", "dt", "method") if cell.measure == "optimizer" else ("tolerance",)
    options = {name: value for name, value in cell.options if name not in ignored}
    options |= {"threads": 1, "keep_final": False, "progress": False, "rng": cell.seed}
    if cell.measure == "optimizer":
        return run_optimizer(problem._with_noise(cell.noise or "problem"), cell.optimizer, **options)
    return simulate(sde(problem, cell.optimizer, model=cell.model, noise=cell.noise), **options)


def _measurements(problem: Quadratic, run: Run) -> Record:
    record: Record = trace_and_loss(run, problem)
    try:
        return record | {"kl_curve": asdict(kl_curve(run))}
    except TooFewSamplesError as error:
        return record | {"kl_refusal": str(error)}


def _verdict(problem: Quadratic, cell: Cell, run: Run) -> Record:
    try:
        law = cell_law(problem, cell)
    except ValueError:  # the closed form's own cell says why
        return {}
    check = compare(run, law, tolerance=dict(cell.options).get("tolerance", 0.05))
    return {name: getattr(check, name) for name in ("verdict", "max_relative_error", "sampling_error", "mean_error")}
