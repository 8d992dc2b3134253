"""The torch ensemble, which runs a solver on a user's SDE on any torch device.

A function that is written for tensors is mapped over the paths by `torch.vmap`. One that is written for NumPy is
traced, and its program is run on tensors.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from sde_sim._support.checks import Array, agree
from sde_sim.errors import InputError
from sde_sim.integrate.brownian import GivenBrownian
from sde_sim.integrate.driver import Block
from sde_sim.integrate.moments import covariance_fits
from sde_sim.integrate.sde import SDE, Diffusion, diffusion_shape
from sde_sim.integrate.solvers import Solver
from sde_sim.integrate.terms import ConstantTerm, Function, PlainTerm, Term, TracedTerm, takes_time
from sde_sim.tracing.program import Constant, Operation, Program, Value

from .protocol import Capacity, Launcher
from .torch_common import CrossSums, ModeSums, TorchBackend, float64_device, to_device
from .torchsde import UnitIncrements

# The operations whose names differ in torch. Its own `equal` compares whole tensors.
_TORCH_NAMES = {"power": "pow", "equal": "eq", "rint": "round", "true_divide": "divide"}
_ANY_SIZE = 2**62
_SHORT_PROGRAM = 64  # operations


def callable_on_arrays(process: Diffusion, start: Array, backend: TorchBackend) -> Diffusion:
    """Return the process with functions that take NumPy's points, so that it can be checked as any other is."""
    point = np.atleast_2d(start)[0]

    def adapted(name: str, function: Function, shape: tuple[int, ...]) -> Function:
        mapped = _MappedTerm(function, shape, takes_time(name, function))

        def on_arrays(t: float, x: Array) -> Array:
            return mapped.at_point(t, _to_tensor(np.atleast_1d(x), backend)).detach().cpu().numpy()

        for version in (function, on_arrays):
            with suppress(InputError):
                PlainTerm.for_points_like(point, name, version, shape)(0.0, point[None])
                return version
        return function  # Its own error will be shown.

    diffusion = process.diffusion
    if callable(diffusion):
        diffusion = adapted("diffusion", diffusion, diffusion_shape(process))
    return replace(process, drift=adapted("drift", process.drift, (process.dim,)), diffusion=diffusion)


@dataclass(frozen=True)
class _MappedTerm:
    """A user's function of one point, mapped over the rows of a tensor."""

    function: Callable[..., Value]
    shape: tuple[int, ...]
    takes_time: bool
    cost = 0.0

    def __call__(self, t: float, points: torch.Tensor) -> torch.Tensor:
        return torch.vmap(partial(self.at_point, t))(points)

    def at_point(self, t: float, x: torch.Tensor) -> torch.Tensor:
        x = x.clone()  # The function may work in place.
        # The time stays on the CPU, where math, NumPy and torch can all read it.
        time = torch.tensor(t, dtype=torch.float64)
        value = _stacked(self.function(time, x) if self.takes_time else self.function(x), x)
        if not value.is_complex():  # which is refused
            value = value.to(x.dtype)
        return value.expand(self.shape) if value.numel() == 1 else value.reshape(self.shape)


def _stacked(value: Value, like: torch.Tensor) -> torch.Tensor:
    if isinstance(value, list | tuple):
        return torch.stack([_stacked(entry, like).squeeze() for entry in value])
    return value.to(like.device) if isinstance(value, torch.Tensor) else like.new_tensor(value)


class _TensorProgram:
    """A traced term, run on tensors."""

    cost = 0.0

    def __init__(self, term: TracedTerm, backend: TorchBackend) -> None:
        self._term = term
        self._backend = backend
        nodes = tuple(
            Constant(_to_tensor(np.asarray(node.value), backend)) if isinstance(node, Constant) else node
            for node in term.program.nodes
        )
        self._program = Program(nodes, term.program.outputs)

    def __call__(self, t: float, points: torch.Tensor) -> torch.Tensor:
        def call(operation: Operation, *operands: torch.Tensor) -> torch.Tensor:
            if operation is np.where:
                return torch.where(operands[0] != 0, operands[1], operands[2])
            name = _TORCH_NAMES.get(operation.__name__, operation.__name__)
            result: torch.Tensor = (getattr(torch, name, None) or getattr(torch.special, name))(*operands)
            return result.to(points.dtype)

        outputs = self._program.evaluate(self._term.inputs(points.new_full((), t), points), call)
        if self._term.entrywise:
            return outputs[0].expand(points.shape)
        columns = [output.expand(len(points)) for output in outputs]
        return torch.stack(columns, dim=1).reshape(len(points), *self._term.shape)


def _tensor_term(term: Term, plain: Term, function: object, sde: SDE, backend: TorchBackend) -> Term:
    """Return the first way of running a term on tensors that gives Python's values near the start."""
    if not isinstance(plain, PlainTerm):
        return ConstantTerm(_to_tensor(plain(0.0, sde.probes), backend))
    assert callable(function)
    candidates: list[Term] = [_MappedTerm(function, plain.shape, takes_time(plain.name, function))]
    if isinstance(term, TracedTerm):
        # A long program launches far more kernels than torch.vmap does.
        is_short = len(term.program.operations) <= _SHORT_PROGRAM
        candidates.insert(0 if is_short else 1, _TensorProgram(term, backend))
    points = _to_tensor(sde.probes, backend)
    expected = plain(0.0, points.cpu().double().numpy())
    rounding = 1000 * torch.finfo(points.dtype).eps * (np.abs(expected).max() + np.abs(sde.probes).max())
    cause = "it gave other values than in Python"
    for candidate in candidates:
        try:
            if agree(candidate(0.0, points).detach().cpu().numpy(), expected, rounding):
                return candidate
        except Exception as error:  # The function is the user's, and may raise anything.
            cause = repr(error)
    raise InputError(
        f"{plain.name} failed on a torch tensor: {cause}. For this back end, write it with arithmetic and torch's "
        "functions, and torch.where in place of `if`."
    )


class TorchEnsemble:
    """`solver` works on tensors. `array_solver` is the same on arrays, and explains a divergence."""

    def __init__(
        self,
        solver: Solver,
        array_solver: Solver,
        start: Array,
        block: Block,
        key: int,
        thinning: int,
        coupled: bool,
        backend: TorchBackend,
    ) -> None:
        self._solver = solver
        self._array_solver = array_solver
        self._x: Value = _to_tensor(start, backend)
        self._normals = UnitIncrements(self._x.new_empty(len(start), solver.sde.noises), None, block, key)
        self._edges = block.edges
        self._thinning = thinning
        self._coupled = coupled
        self._sums: ModeSums | CrossSums | None = None
        self._steps_done = 0
        self._sums_began = 0

    @torch.no_grad()
    def advance(self, steps: int) -> None:
        brownian = self._solver.brownian
        for _ in range(steps):
            before = self._x
            increment = brownian.increment(self._steps_done, [self._normals().clone() for _ in range(brownian.draws)])
            self._x = self._solver.step(self._solver.time_at(self._steps_done), before, increment)
            self._steps_done += 1
            if self._sums and (self._steps_done - self._sums_began) % self._thinning == 0:
                points = self._float64_points()
                self._sums.add(points.new_zeros(points.shape[1]), points)
        if not self._x.isfinite().all():  # Once a call is enough, and a GPU must stop to answer.
            still_finite = before[before.isfinite().all(dim=1)]
            raise self._array_solver.divergence(self._steps_done, still_finite.cpu().double().numpy())

    def positions(self) -> Array:
        return self._float64_points().cpu().numpy()

    def begin_observing(self) -> None:
        kind = CrossSums if self._coupled else ModeSums
        self._sums = kind(self._float64_points()[0], self._edges)
        self._sums_began = self._steps_done

    def moments(self, last: bool = True) -> tuple[Array, Array]:
        assert self._sums is not None
        return (self._sums if last else copy.deepcopy(self._sums)).moments()

    def _float64_points(self) -> torch.Tensor:
        return self._x.to(float64_device(self._x.device)).double()


def torch_launcher(solver: Solver, process: Diffusion, thinning: int, backend: TorchBackend) -> Launcher[TorchEnsemble]:
    """Run a solver on tensors. `process` has the functions as the user wrote them."""
    sde = solver.sde
    on_tensors = replace(
        sde,
        drift=_tensor_term(sde.drift, sde.plain_drift, process.drift, sde, backend),
        diffusion=_tensor_term(sde.diffusion, sde.plain_diffusion, process.diffusion, sde, backend),
    )
    brownian = solver.brownian
    coupled = not sde.entrywise and covariance_fits(sde.dim)
    capacity = backend.capacity(sde.dim, not sde.entrywise)
    if isinstance(brownian, GivenBrownian):
        brownian = replace(brownian, increments=_to_tensor(brownian.increments, backend))
        capacity = Capacity(workers=1, smallest_block=_ANY_SIZE, largest_block=_ANY_SIZE)
    tensor_solver = type(solver)(on_tensors, solver.dt, brownian, solver.start_time)
    return Launcher(
        launch=lambda block, start, key: TorchEnsemble(
            tensor_solver, solver, start, block, key, thinning, coupled, backend
        ),
        backend="torchsde",
        coupled=coupled,
        whole_points=True,
        drops_correlations=not sde.entrywise and not coupled,
        capacity=capacity,
        session=partial(backend.session, coupled),
        device=backend.device,
        dtype=backend.dtype,
    )


def _to_tensor(values: Array, backend: TorchBackend) -> Value:
    return to_device(values, backend.target, getattr(torch, backend.dtype))
