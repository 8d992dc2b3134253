"""The quadratic loss ½ (x − x*)ᵀ H (x − x*) and its gradient noise."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.archive import write_archive
from sde_sim._support.checks import Array, frozen
from sde_sim._support.devices import torch_device
from sde_sim._support.memory import require_memory
from sde_sim._support.text import summary
from sde_sim.errors import InputError
from sde_sim.laws.gaussian import Gaussian, dimension, sum_over_modes
from sde_sim.laws.process import DENSE_COPIES
from sde_sim.linalg import arrays as linear
from sde_sim.linalg.decomposition import decomposing_on, eigh
from sde_sim.linalg.lanczos import Quadrature

from .curvature import CurvaturePolicy, apply_policy
from .examples import Examples, checked_examples
from .spectrum import nodes_and_counts, per_node


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Quadratic:
    """A loss near its minimum. Build one with a `from_` method, or with `load_quadratic`.

    Those that are given H take these keywords:

    - `noise`: the covariance C of one example's gradient, a matrix or its diagonal. By default C = H.
    - `minimum`: x*, the unregularised minimum, by default zero. Weight decay pulls the mean from it.
    - `center`: instead of `minimum`, the mean itself, used as given. Trained weights are a center.
    - `center_norm`: instead of either, the center's length alone. The KL needs no more.
    - `negative`: "abs", "clip" or "error", for negative curvature.
    - `floor`: smaller curvatures are raised to it.

    >>> Quadratic.from_matrix([[2, 1], [1, 2]], minimum=[1, 0]).curvatures
    array([1., 3.])
    """

    kind: str  # "matrix", "diagonal" or "spectrum"
    curvatures: Array  # the eigenvalues of H, after the policy
    multiplicities: Array | None
    noise: Array | None
    minimum: Array | None  # None if a center was given
    center: Array | None
    center_norm: float | None  # if only this was given; `center` is then the point of that length with equal entries
    policy: CurvaturePolicy
    _basis: Array | None = None
    _given: Array  # the matrix or values before the policy
    _signed: Array  # the eigenvalues before the policy
    _probes: Array | None  # for each node, the Lanczos probe that gave it
    _located: bool  # whether a minimum, a center or its norm was given
    _rotated: bool = False  # of the minimum or center, only the length in each eigenspace is kept
    _examples: Examples | None = None

    @classmethod
    def from_matrix(
        cls,
        hessian: ArrayLike,
        *,
        noise: ArrayLike | None = None,
        minimum: ArrayLike | None = None,
        center: ArrayLike | None = None,
        center_norm: float | None = None,
        negative: str = "abs",
        floor: float | None = None,
        device: Any = None,
    ) -> Self:
        """From a symmetric matrix, dense or sparse. A sparse diagonal one is never made dense.

        A large matrix is decomposed on `device` if that is a CUDA GPU; for a tensor, on its own device.

        >>> Quadratic.from_matrix([[2, 1], [1, 2]]).curvatures
        array([1., 3.])
        """
        source: Any = hessian
        rest = (noise, minimum, center, center_norm, negative, floor)
        device = getattr(source, "device", None) if device in (None, "cpu") else torch_device(device, "float32")
        shape: tuple[int, ...] = getattr(source, "shape", ())
        if len(shape) == 2 and shape[0] == shape[1] > 0:
            if hasattr(source, "tocoo") and np.array_equal(source.tocoo().row, source.tocoo().col):
                require_memory(64 * shape[0], f"A diagonal Hessian with d = {shape[0]:,}")
                values = check.vector("hessian", source.diagonal())
                return cls._build("diagonal", values, None, None, *rest)
            require_dense(shape[0])
        matrix = check.symmetric_matrix("hessian", hessian)
        with decomposing_on(device):
            return cls._build("matrix", matrix, None, None, *rest)

    @classmethod
    def from_diagonal(
        cls,
        values: ArrayLike,
        *,
        noise: ArrayLike | None = None,
        minimum: ArrayLike | None = None,
        center: ArrayLike | None = None,
        center_norm: float | None = None,
        negative: str = "abs",
        floor: float | None = None,
    ) -> Self:
        """From H = diag(values), in the optimizer's own coordinates.

        >>> Quadratic.from_diagonal([0, 4], floor=0.5).curvatures
        array([0.5, 4. ])
        """
        diagonal = check.vector("values", values)
        return cls._build("diagonal", diagonal, None, None, noise, minimum, center, center_norm, negative, floor)

    @classmethod
    def from_spectrum(
        cls,
        values: ArrayLike,
        *,
        multiplicities: ArrayLike | None = None,
        weights: ArrayLike | None = None,
        dim: int | None = None,
        noise: ArrayLike | None = None,
        minimum: ArrayLike | None = None,
        center: ArrayLike | None = None,
        center_norm: float | None = None,
        negative: str = "abs",
        floor: float | None = None,
    ) -> Self:
        """From eigenvalues, with their `multiplicities` (counts), or Lanczos `weights` and `dim`.

        Vectors have one entry for each value, which all its copies share. With multiplicities,
        `minimum` and `center` may also list every coordinate, in the order of the values.

        >>> Quadratic.from_spectrum([0.01, 5], weights=[0.75, 0.25], dim=1000).multiplicities
        array([750., 250.])
        """
        nodes, counts, kept, probes = nodes_and_counts(values, multiplicities, weights, dim)
        if noise is not None:
            noise = check.vector("noise (for a spectrum, one variance for each value)", noise, kept.size)[kept]
        whole = None if multiplicities is None else counts
        minimum, rotated_minimum = per_node("minimum", minimum, whole, kept)
        center, rotated_center = per_node("center", center, whole, kept)
        problem = cls._build("spectrum", nodes, counts, probes, noise, minimum, center, center_norm, negative, floor)
        return replace(problem, _rotated=rotated_minimum or rotated_center)

    @classmethod
    def from_least_squares(cls, X: ArrayLike, y: ArrayLike) -> Self:
        """From F(x) = ‖X x − y‖² / (2n), so H = XᵀX / n. `run_optimizer` draws real minibatches of its rows.

        `minimum` is the least-squares solution of least norm, and `noise` the gradient covariance there.

        >>> Quadratic.from_least_squares([[1.0], [1.0]], [1.0, 3.0]).noise
        array([[1.]])
        """
        examples = checked_examples(X, y)
        require_dense((features := examples.features).shape[1])
        minimum = np.linalg.lstsq(features, examples.targets, rcond=None)[0]
        problem = cls.from_matrix(features.T @ features / len(features), minimum=minimum)
        return replace(problem, noise=frozen(examples.covariance(minimum)), _examples=examples)

    @staticmethod
    def from_operator(
        operator: Any,
        *,
        method: str = "auto",
        probes: int = 8,
        steps: int = 100,
        center: ArrayLike | None = None,
        center_norm: float | None = None,
        negative: str = "abs",
        floor: float | None = None,
        progress: bool | None = None,
        rng: Any = None,
    ) -> "Quadratic":
        """From a symmetric SciPy LinearOperator or sparse matrix.

        `method="exact"` builds the matrix, and "lanczos" estimates the spectrum by stochastic Lanczos
        quadrature, from `probes` × `steps` products. "auto" is exact up to d = 3,000.

        >>> import scipy.sparse
        >>> Quadratic.from_operator(2 * scipy.sparse.identity(10**6), probes=1, rng=0).curvatures.round(9)
        array([2.])
        """
        from .matrix_free import from_operator

        options = {"center": center, "center_norm": center_norm, "negative": negative, "floor": floor}
        return from_operator(operator, Quadrature.checked(method, probes, steps, rng), progress, **options)

    @staticmethod
    def from_torch(
        model: Any,
        loss_fn: Any,
        data: Any,
        *,
        curvature: str = "hessian",
        method: str = "auto",
        probes: int = 8,
        steps: int = 100,
        negative: str = "abs",
        floor: float | None = None,
        device: Any = None,
        dtype: Any = None,
        progress: bool | None = None,
        rng: Any = None,
    ) -> "Quadratic":
        """From the mean of `loss_fn(model(inputs), targets)` over `data`, about the model's trainable weights.

        `data` is a pair of tensors, a Dataset, or batches of pairs such as a DataLoader. `curvature` is
        "hessian" or "gauss-newton", and `method` is as in `from_operator`. The exact matrix comes with the
        gradient covariance and the weights as its `center`, and is worked out in float64; a Lanczos spectrum
        comes with their `center_norm`. The model is evaluated in eval mode, on its own device unless one is
        named, and is left as it was.

        >>> import torch
        >>> model, data = torch.nn.Linear(1, 1, bias=False), (torch.tensor([[3.0]]), torch.tensor([[1.0]]))
        >>> Quadratic.from_torch(model, torch.nn.MSELoss(), data).hessian
        array([[18.]])
        """
        from .matrix_free import from_torch

        parts, quadrature = (model, loss_fn, data), Quadrature.checked(method, probes, steps, rng)
        return from_torch(parts, curvature, quadrature, device, dtype, progress, negative=negative, floor=floor)

    @classmethod
    def _build(
        cls,
        kind: str,
        given: Array,
        counts: Array | None,
        probes: Array | None,
        noise: ArrayLike | None = None,
        minimum: ArrayLike | None = None,
        center: ArrayLike | None = None,
        center_norm: float | None = None,
        negative: str = "abs",
        floor: float | None = None,
    ) -> Self:
        places = sum(place is not None for place in (minimum, center, center_norm))
        if places > 1:
            raise InputError(
                "Give minimum (x*, before weight decay), center (the mean itself) or center_norm; not both."
            )
        size = len(given)
        if center_norm is not None:
            center_norm = check.number("center_norm", center_norm, least=0)
            center = center_norm / dimension(size, counts) ** 0.5
        noise = None if noise is None else check.covariance_like("noise", noise, size)
        location = check.vector("minimum", 0.0 if minimum is None else minimum, size) if center is None else None
        center = None if center is None else check.vector("center", center, size)
        values, basis = (given, None) if given.ndim == 1 else eigh(given)
        curvatures, policy = apply_policy(values, counts, negative, floor)
        values = curvatures if np.array_equal(curvatures, values) else values
        return cls(
            kind=kind,
            curvatures=curvatures,
            multiplicities=counts,
            noise=noise,
            minimum=location,
            center=center,
            center_norm=center_norm,
            policy=policy,
            _basis=basis,
            _given=values if basis is None else given,
            _signed=values,
            _probes=probes,
            _located=places > 0,
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a versioned .npz, which `load_quadratic` reads back whole.

        >>> Quadratic.from_diagonal([1, 4]).save("problem.npz")
        """
        from sde_sim.io.stored_problems import FORMAT, stored_arrays

        write_archive(path, *FORMAT, stored_arrays(self))

    @property
    def dim(self) -> int:
        """The number of coordinates, multiplicities counted."""
        return dimension(self.curvatures.size, self.multiplicities)

    @cached_property
    def hessian(self) -> Array:
        """H after the curvature policy: a matrix, or its diagonal where the problem has no matrix."""
        if self._basis is not None and not (self.policy.negative_share or self.policy.floored_share):
            return self._given
        return frozen(linear.from_eigen(self.curvatures, self._basis))

    @property
    def _location(self) -> Array:
        """x*, or the center that stands in for it."""
        location = self.minimum if self.center is None else self.center
        assert location is not None
        return location

    def gradient_covariance(self, x: ArrayLike) -> Array:
        """C(x), the covariance of one example's gradient: a matrix or its diagonal. Only least squares' varies.

        >>> Quadratic.from_least_squares([[1.0], [3.0]], [0.0, 0.0]).gradient_covariance([1.0])
        array([[16.]])
        """
        point = check.vector("x", x, self.curvatures.size)
        if self._examples is not None:
            return self._examples.covariance(point)
        return self.hessian if self.noise is None else self.noise

    def excess_loss(self, law: Gaussian) -> float:
        """E F(x) − F(x*) under the law: ½ tr(H M) + ½ (μ − x*)ᵀ H (μ − x*). A center stands in for x*.

        >>> Quadratic.from_diagonal([4]).excess_loss(Gaussian([1], [0.5]))
        3.0
        """
        if law.mean.size != self.curvatures.size:
            raise InputError(f"The law has {law.mean.size} entries and the problem {self.curvatures.size}.")
        if self.hessian.ndim == 1:
            return sum_over_modes(self.hessian * law.variances, self.multiplicities) / 2 + self._loss_at(law.mean)
        return float(np.vdot(self.hessian, law.covariance)) / 2 + self._loss_at(law.mean)

    def _loss_at(self, point: Array) -> float:
        shift = point - self._location
        return sum_over_modes(shift * linear.apply(self.hessian, shift), self.multiplicities) / 2

    def _require_basis(self, purpose: str) -> None:
        if self.kind == "spectrum":
            raise InputError(
                f"{purpose} depends on the coordinates, and a spectrum has no eigenvectors. "
                "If the Hessian really is diagonal, use Quadratic.from_diagonal (--diagonal)."
            )

    def __repr__(self) -> str:
        return summary(
            f"Quadratic from a {self.kind}, d = {self.dim:,}",
            {
                "curvatures": self.curvatures,
                "policy": str(self.policy),
                "Lanczos probes": None if self._probes is None else int(self._probes.max()) + 1,
                "minimum": self.minimum,
                "center": self.center if self.center_norm is None else f"of norm {self.center_norm:.6g}",
                "noise": "C = H" if self.noise is None else self.noise,
            },
        )


def require_dense(size: int) -> None:
    require_memory(8 * DENSE_COPIES * size**2, f"A dense Hessian with d = {size:,}", "Pass its spectrum")


def require_problem(problem: Any) -> None:
    if not isinstance(problem, Quadratic):
        raise InputError(
            f"Expected a Quadratic, got a {type(problem).__name__}. Build one with Quadratic.from_matrix, "
            "from_diagonal or from_spectrum, or with load_quadratic."
        )
