"""Filling a grid: closed forms in bulk, and the cells that take real work through a store and an executor."""

import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from sde_sim._support import checks as check
from sde_sim._support.checks import Seed
from sde_sim._support.progress import Progress
from sde_sim._support.text import brief
from sde_sim.errors import InputError
from sde_sim.grids import SweepArguments, sweep_over
from sde_sim.integrate.options import seed_and_key
from sde_sim.laws.gaussian import wrap_gaussian
from sde_sim.optimizers import unwrap_optimizer
from sde_sim.pac_bayes.bounds import gap_bound, sample_count
from sde_sim.problems import Quadratic
from sde_sim.theory.assumptions import UNCONFINED
from sde_sim.theory.lemma4 import modal_gaussian
from sde_sim.theory.models import INTEGRATOR_ONLY

from .cells import JUDGED, MEASURED, Cell, Record, cell_law, fingerprint, own_rule, reference_law, revision
from .closed_forms import PROBE_SUMS, SUMS, has_modal_sums, modal_sums, rescaled, scales
from .dataset import labelled, variables
from .dispatch import dispatch, require_executor
from .grid import RUN, SCALING, Grid, make_grid
from .store import opened

if TYPE_CHECKING:
    import xarray

_FIXED_MEAN = (
    "The problem has a center, so weight decay does not move the mean here: it is held fixed, and only the spread "
    "changes. Training with another weight decay would end at other weights."
)


def sweep(
    problem: Any,
    optimizer: Any = None,
    *,
    simulate: bool | str = False,
    store: str | os.PathLike[str] | None = None,
    executor: Any = None,
    progress: bool | None = None,
    rng: Seed = None,
    **settings: Any,
) -> "xarray.Dataset":
    """The KL, the gap bound and more over a grid, with one dimension for each argument that is a list or an array.

    - `problem`: a Quadratic, or a dict from labels to Quadratics or to (Quadratic, optimizer) pairs.
    - `optimizer`: a class, a name or an instance, or a list of them. Your own need `simulate="optimizer"`.
    - `settings`: the optimizers'; `model` (an SDE's, or "predict") and `noise`; the bound's `prior_variance`,
      `samples` and `failure_probability`; a run's `tolerance`, `paths`, `steps`, `burn_in`, `dt`, `method`, `dtype`.
      A tuple is one value, such as `betas`, or a `weight_decay` for each coordinate.
    - `simulate`: True also simulates each cell's SDE, and "optimizer" runs the real optimizer instead.
    - `store`: a folder that keeps each cell as it ends, so that the sweep resumes and a wider one reuses it.
    - `executor`: a concurrent.futures executor or a Dask client. By default the local cores.

    A cell that cannot be computed is NaN, and the variable `failure` says why.

    `problem` may be a `Snapshot` instead. Each cell is then the end of a `forecast`, and the settings are `lr` (the
    first group's; the others keep their proportion), `lr_factor`, `batch_size`, `sampling` and `steps`.

    >>> from sde_sim import AdamW, Quadratic
    >>> grid = sweep(Quadratic.from_diagonal([4.0]), AdamW, lr=0.1, weight_decay=[0.0, 0.5], batch_size=2)
    >>> grid.trace.values
    array([0.0125, 0.01  ])
    """
    arguments = SweepArguments(
        optimizer=optimizer,
        simulate=simulate,
        store=store,
        executor=executor,
        progress=progress,
        rng=rng,
        settings=settings,
    )
    return sweep_over(problem, arguments)


@sweep_over.register(Quadratic)
@sweep_over.register(Mapping)
@sweep_over.register(tuple)
def _sweep_quadratics(problem: object, arguments: SweepArguments) -> "xarray.Dataset":
    simulate, store, executor = arguments.simulate, arguments.store, arguments.executor
    progress, rng = arguments.progress, arguments.rng
    grid = make_grid(problem, arguments.optimizer, arguments.settings)
    check.choice("simulate", simulate, (False, True, "optimizer"))
    if not simulate and (idle := [name for name in RUN if name in grid.values]):
        raise InputError(f"{idle[0]} is a setting of a run. Add simulate=True (--simulate), or leave it out.")
    require_executor(executor)
    seed, key = seed_and_key(rng)
    fingerprints = {label: fingerprint(each) for label, each in grid.problems.items()}
    with opened(store, fingerprints, key if seed is None else seed) as shelf:
        seed = shelf.seed if rng is None else key if seed is None else seed
        filling = _Filling(grid, fingerprints, simulate, seed)
        jobs: dict[str, list[Cell]] = defaultdict(list)
        for cell in filling.places:
            if (record := shelf.get(cell)) is None:
                jobs[cell.run_key].append(cell)
            else:
                filling.enter(cell, record)

        def finish(job: list[Cell], records: list[Record]) -> None:
            for cell, record in zip(job, records, strict=True):
                shelf.put(cell, record)
                filling.enter(cell, record)

        if jobs:
            with Progress(progress, "Sweeping") as display:
                problems = {fingerprints[label]: each for label, each in grid.problems.items()}
                dispatch(problems, list(jobs.values()), executor, finish, display)
    attributes = {"seed": str(seed), "simulate": str(simulate).lower(), "notes": "\n".join(_notes(grid, simulate))}
    return labelled(grid, variables(grid, filling.found), attributes)  # type: ignore[no-any-return, unused-ignore]


class _Filling:
    """Arrays over the outer axes, then weight decay, lr and batch size; and the cells that they still wait for."""

    def __init__(self, grid: Grid, fingerprints: dict[str, str], simulate: bool | str, seed: int) -> None:
        self._grid = grid
        self._simulate = simulate
        self._seed = seed
        shape = [len(grid.values.get(name, [None])) for name in (*grid.outer, *SCALING)]
        numbers = (*SUMS, *PROBE_SUMS, "dim", *((MEASURED + JUDGED) * bool(simulate)))
        texts = ("failure", *(("verdict", "kl_curve") * bool(simulate)))
        self.found: dict[str, Any] = {name: np.full(shape, np.nan) for name in numbers}
        self.found |= {name: np.full(shape, "", object) for name in texts}
        self.found |= {"seed": np.zeros(shape, int)} if simulate else {}
        # Where each cell goes, and by what factor its covariance is then multiplied.
        self.places: dict[Cell, list[tuple[tuple[int, ...], Any]]] = defaultdict(list)
        for index in np.ndindex(*shape[:-3]):
            point = {name: grid.values[name][i] for name, i in zip(grid.outer, index, strict=True)}
            self._plan(index, point, fingerprints[point["problem"]])

    def _plan(self, index: tuple[int, ...], point: dict[str, Any], mark: str) -> None:
        problem = self._grid.problems[point["problem"]]
        optimizer = self._grid.optimizer_at(point)
        base = Cell(mark, optimizer, point["model"], point.get("noise"))
        decays, rates, batches = (self._grid.values.get(name, [getattr(optimizer, name)]) for name in SCALING)
        factors = np.divide.outer(rates, np.array(batches, float))
        self.found["dim"][index] = problem.dim
        single = all(isinstance(decay, float) for decay in decays)
        modal = single and has_modal_sums(problem, unwrap_optimizer(optimizer, settling=False), base.model, base.noise)
        if self._simulate or not modal:  # only then are there cells
            base = replace(base, revision=revision(problem, base.model))
        if modal:
            sums = {
                name: row[:, None, None]
                for name, row in modal_sums(problem, unwrap_optimizer(optimizer), np.array(decays)).items()
            }
            for name, values in rescaled(sums, factors, problem.dim).items():
                self.found[name][index] = values
            self.found["failure"][index][np.isnan(sums["trace"].ravel())] = UNCONFINED
        elif scales(base.model):
            for row, decay in enumerate(decays):
                unit = replace(optimizer, weight_decay=decay, lr=1.0, batch_size=1)
                self.places[replace(base, optimizer=unit, rule=own_rule(unit))].append(((*index, row), factors))
        if scales(base.model) and not self._simulate:
            return
        measure = "optimizer" if self._simulate == "optimizer" or base.model == "predict" else "sde"
        options = tuple((name, point[name]) for name in RUN if name in point)
        for (i, decay), (j, lr), (k, batch) in product(*map(enumerate, (decays, rates, batches))):
            cell = replace(base, optimizer=replace(optimizer, weight_decay=decay, lr=lr, batch_size=batch))
            cell = replace(cell, rule=own_rule(cell.optimizer))
            runs = [replace(cell, measure=measure, options=options, root_seed=self._seed)] * bool(self._simulate)
            for each in [cell] * (not scales(base.model)) + runs:
                self.places[each].append(((*index, i, j, k), 1.0))

    def enter(self, cell: Cell, record: Record) -> None:
        for place, factor in self.places[cell]:
            failure = self.found["failure"][(*place, ...)]
            # A closed form's reason comes first, whichever ends first.
            if reason := record.get("failure") or record.get("kl_refusal"):
                failure[(failure == "") | (cell.measure is None)] = reason
            values = {name: value for name, value in record.items() if name in self.found and name != "failure"}
            if cell.measure is not None:
                values["seed"] = cell.seed
            elif values:
                values = rescaled(values, factor, int(np.max(self.found["dim"][place])))
            for name, value in values.items():
                self.found[name][place] = value


def _notes(grid: Grid, simulate: bool | str) -> list[str]:
    """What each model's bound hangs on, in the middle of the grid."""
    middle = {name: values[len(values) // 2] for name, values in grid.values.items()}
    notes = []
    for (label, name), model in product(grid.optimizers, models := grid.values["model"]):
        problem = grid.problems[label]
        optimizer = grid.optimizer_at(middle | {"problem": label, "optimizer": name})
        cell = Cell("", optimizer, model, middle.get("noise"))
        with suppress(ValueError, ArithmeticError, MemoryError):  # the cell's own `failure` says why
            modal = has_modal_sums(problem, unwrap_optimizer(optimizer, settling=False), model, cell.noise)
            law = modal_gaussian(problem, unwrap_optimizer(optimizer)) if modal else cell_law(problem, cell)
            where = [label, optimizer.label, model * (len(models) > 1), f"weight decay {brief(optimizer.weight_decay)}"]
            found = gap_bound(wrap_gaussian(law), prior_variance=middle["prior_variance"], samples=1).notes
            if simulate is True and model != "predict" and reference_law(problem, cell) is None:
                found += (INTEGRATOR_ONLY,)
            notes += [f"{', '.join(filter(None, where))}: {note}" for note in found]
    for label, problem in grid.problems.items():
        found = sample_count(problem.samples, middle["samples"])[1]
        if problem.center is not None and len(grid.values.get("weight_decay", ())) > 1:
            found += (_FIXED_MEAN,)
        notes += [": ".join(filter(None, [label, note])) for note in found]
    return notes
