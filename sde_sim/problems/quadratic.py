"""The quadratic loss ½ (x − x*)ᵀ H (x − x*) and its gradient noise."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.archive import Format
from sde_sim._support.checks import Array, Seed, frozen
from sde_sim._support.devices import Device, Precision, require_extra, torch_device
from sde_sim._support.memory import require_memory
from sde_sim._support.text import summary
from sde_sim.errors import InputError
from sde_sim.laws.gaussian import Gaussian, dimension, sum_over_modes
from sde_sim.linalg import Operator, as_operator
from sde_sim.linalg.decomposition import decomposing_on
from sde_sim.linalg.lanczos import Quadrature

from .curvature import Curvature, CurvaturePolicy, MatrixCurvature, Spectrum, nodes_and_counts, per_node, require_dense
from .least_squares import Examples, LeastSquares, checked_examples
from .measurement import Checkpoint, Measurement, WholeMatrix, from_scipy, measure
from .quadratic_loss import Location, QuadraticLoss

if TYPE_CHECKING:
    import torch

FORMAT = Format("quadratic", 1)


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
    - `samples`: n, the number of training examples, for the bounds.

    >>> Quadratic.from_matrix([[2, 1], [1, 2]], minimum=[1, 0]).curvatures
    array([1., 3.])
    """

    noise: Array | None
    samples: int | None  # examples in the training set, if known
    _curvature: Curvature
    _place: Location
    _examples: Examples | None = None
    _checkpoint: Checkpoint | None = None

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
        samples: int | None = None,
        device: Device = None,
    ) -> Self:
        """From a symmetric matrix, dense or sparse. A sparse diagonal one is never made dense.

        A large matrix is decomposed on `device` if that is a CUDA GPU. The default is a tensor's own device.

        >>> Quadratic.from_matrix([[2, 1], [1, 2]]).curvatures
        array([1., 3.])
        """
        source: Any = hessian
        place = minimum, center, center_norm
        if device is None:
            device = getattr(source, "device", None)
        elif device != "cpu":  # which needs no torch
            device = torch_device(device, "float32")
        shape: tuple[int, ...] = getattr(source, "shape", ())
        if len(shape) == 2 and shape[0] == shape[1] > 0:
            if hasattr(source, "tocoo") and np.array_equal(source.tocoo().row, source.tocoo().col):
                require_memory(64 * shape[0], f"A diagonal Hessian with d = {shape[0]:,}")
                diagonal = check.vector("hessian", source.diagonal())
                return cls._build(Curvature.of(diagonal, negative, floor), noise, *place, samples=samples)
            require_dense(shape[0])
        matrix = check.symmetric_matrix("hessian", hessian)
        with decomposing_on(device):
            return cls._build(MatrixCurvature.of(matrix, negative, floor), noise, *place, samples=samples)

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
        samples: int | None = None,
    ) -> Self:
        """From H = diag(values), in the optimizer's own coordinates.

        >>> Quadratic.from_diagonal([0, 4], floor=0.5).curvatures
        array([0.5, 4. ])
        """
        curvature = Curvature.of(check.vector("values", values), negative, floor)
        return cls._build(curvature, noise, minimum, center, center_norm, samples=samples)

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
        samples: int | None = None,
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
        curvature = Spectrum.of(nodes, negative, floor, counts, probes)
        return cls._build(
            curvature, noise, minimum, center, center_norm, samples=samples, rotated=rotated_minimum or rotated_center
        )

    @classmethod
    def from_least_squares(cls, X: ArrayLike, y: ArrayLike) -> Self:
        """From F(x) = ‖X x − y‖² / (2n), so H = XᵀX / n. `run_optimizer` draws real minibatches of its rows.

        `minimum` is the least-squares solution of least norm, and `noise` the gradient covariance there.

        >>> Quadratic.from_least_squares([[1.0], [1.0]], [1.0, 3.0]).noise
        array([[1.]])
        """
        examples = checked_examples(X, y)
        features = examples.features
        require_dense(features.shape[1])
        minimum = np.linalg.lstsq(features, examples.targets, rcond=None)[0]
        problem = cls.from_matrix(features.T @ features / len(features), minimum=minimum, samples=len(features))
        return replace(problem, noise=frozen(examples.covariance(minimum)), _examples=examples)

    @staticmethod
    def from_operator(
        operator: object,
        *,
        method: str = "auto",
        probes: int = 8,
        steps: int = 100,
        center: ArrayLike | None = None,
        center_norm: float | None = None,
        negative: str = "abs",
        floor: float | None = None,
        progress: bool | None = None,
        rng: Seed = None,
    ) -> "Quadratic":
        """From a symmetric SciPy LinearOperator or sparse matrix.

        `method="exact"` builds the matrix, and "lanczos" estimates the spectrum by stochastic Lanczos
        quadrature, from `probes` × `steps` products. "auto" is exact up to d = 3,000.

        >>> import scipy.sparse
        >>> Quadratic.from_operator(2 * scipy.sparse.identity(10**6), probes=1, rng=0).curvatures.round(9)
        array([2.])
        """
        quadrature = Quadrature.checked(method, probes, steps, rng)
        found = measure(from_scipy(operator), quadrature, center, center_norm, progress)
        return Quadratic._measured(found, negative, floor)

    @staticmethod
    def from_torch(
        model: "torch.nn.Module",
        loss_fn: object,
        data: object,
        *,
        curvature: str = "hessian",
        mode: str = "eval",
        method: str = "auto",
        probes: int = 8,
        steps: int = 100,
        negative: str = "abs",
        floor: float | None = None,
        device: Device = None,
        dtype: "Precision | None" = None,
        progress: bool | None = None,
        rng: Seed = None,
    ) -> "Quadratic":
        """From the mean of `loss_fn(model(inputs), targets)` over `data`, about the model's trainable weights.

        `data` is (inputs, targets), a Dataset, or batches such as a DataLoader; inputs may be tuples or dicts.
        `loss_fn=None` calls `model(**batch)` and takes its `.loss`. `curvature` is "hessian" or "gauss-newton",
        and `method` is as in `from_operator`. The exact matrix comes with the gradient covariance and the weights
        as its `center`, and is worked out in float64; a Lanczos spectrum comes with their `center_norm`.

        `mode="train"` keeps dropout and batch statistics. The model runs on its own device unless one is named,
        and is left as it was. It is refused if its derivatives do not match finite differences of its loss.

        >>> import torch
        >>> model, data = torch.nn.Linear(1, 1, bias=False), (torch.tensor([[3.0]]), torch.tensor([[1.0]]))
        >>> Quadratic.from_torch(model, torch.nn.MSELoss(), data).hessian
        array([[18.]])
        """
        quadrature = Quadrature.checked(method, probes, steps, rng)
        require_extra("torch", "from_torch")
        from .pytorch.measurement import measure_model

        found = measure_model(
            model,
            loss_fn,
            data,
            curvature=curvature,
            mode=mode,
            quadrature=quadrature,
            device=device,
            dtype=dtype,
            progress=progress,
        )
        return Quadratic._measured(found, negative, floor)

    @classmethod
    def _measured(cls, found: Measurement, negative: str, floor: float | None) -> Self:
        build = cls.from_matrix if isinstance(found.curvature, WholeMatrix) else cls.from_spectrum
        return replace(build(**vars(found.curvature), negative=negative, floor=floor), _checkpoint=found.checkpoint)

    @classmethod
    def _build(
        cls,
        curvature: Curvature,
        noise: ArrayLike | None = None,
        minimum: ArrayLike | None = None,
        center: ArrayLike | None = None,
        center_norm: float | None = None,
        *,
        samples: int | None = None,
        rotated: bool = False,
    ) -> Self:
        size = curvature.values.size
        place = Location.checked(minimum, center, center_norm, size=size, dim=dimension(size, curvature.multiplicities))
        covariance = None if noise is None else check.covariance_like("noise", noise, size)
        samples = None if samples is None else check.count("samples", samples)
        return cls(noise=covariance, samples=samples, _curvature=curvature, _place=replace(place, rotated=rotated))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a versioned .npz, which `load_quadratic` reads back whole.

        >>> Quadratic.from_diagonal([1, 4]).save("problem.npz")
        """
        known: dict[str, ArrayLike] = {"samples": self.samples} if self.samples else {}
        FORMAT.write(path, self._stored() | known | (vars(self._checkpoint) if self._checkpoint else {}))

    def _stored(self) -> dict[str, ArrayLike]:
        """All that defines the laws, from before the curvature policy. A sweep's store knows the problem by these."""
        parts = {
            "kind": self.kind,
            "given": self._curvature.given,
            "counts": self.multiplicities,
            "probes": self._curvature.probes,
            "noise": self.noise,
            "minimum": self.minimum if self._place.given else None,
            "center": self.center if self.center_norm is None else None,
            "center_norm": self.center_norm,
            "rotated": self._place.rotated or None,
            "negative": self.policy.negative,
            "floor": self.policy.floor,
            **(vars(self._examples) if self._examples else {}),
        }
        return {name: part for name, part in parts.items() if part is not None}

    @property
    def kind(self) -> str:
        """How H is known: "matrix", "diagonal" or "spectrum"."""
        return self._curvature.kind

    @property
    def curvatures(self) -> Array:
        """The eigenvalues of H, after the policy."""
        return self._curvature.values

    @property
    def multiplicities(self) -> Array | None:
        return self._curvature.multiplicities

    @property
    def policy(self) -> CurvaturePolicy:
        return self._curvature.policy

    @property
    def minimum(self) -> Array | None:
        """None if a center was given."""
        return None if self._place.is_center else self._place.point

    @property
    def center(self) -> Array | None:
        """If only its norm was given, the point of that length with equal entries."""
        return self._place.point if self._place.is_center else None

    @property
    def center_norm(self) -> float | None:
        """If only this was given."""
        return self._place.norm

    @property
    def dim(self) -> int:
        """The number of coordinates, multiplicities counted."""
        return dimension(self.curvatures.size, self.multiplicities)

    @property
    def hessian(self) -> Array:
        """H after the curvature policy: a matrix, or its diagonal where the problem has no matrix."""
        return self._hessian.array

    @property
    def _hessian(self) -> Operator:
        return self._curvature.operator

    @property
    def _location(self) -> Array:
        """x*, or the center that stands in for it."""
        return self._place.point

    @cached_property
    def _loss(self) -> QuadraticLoss:
        covariance = self._hessian if self.noise is None else as_operator(self.noise)
        if self._examples is None:
            return QuadraticLoss(self._location, self._hessian, covariance)
        return LeastSquares(self._location, self._hessian, covariance, self._examples)

    def _with_noise(self, noise: str) -> Self:
        if check.choice("noise", noise, ("hessian", "problem")) == "problem" or self.noise is None:
            return self
        return replace(self, noise=None, _examples=None)

    def gradient_covariance(self, x: ArrayLike) -> Array:
        """C(x), the covariance of one example's gradient: a matrix or its diagonal. Only least squares' varies.

        >>> Quadratic.from_least_squares([[1.0], [3.0]], [0.0, 0.0]).gradient_covariance([1.0])
        array([[16.]])
        """
        point = check.vector("x", x, self.curvatures.size)
        return self._loss.noise(point).array

    def excess_loss(self, law: Gaussian) -> float:
        """E F(x) − F(x*) under the law: ½ tr(H M) + ½ (μ − x*)ᵀ H (μ − x*). A center stands in for x*.

        >>> Quadratic.from_diagonal([4]).excess_loss(Gaussian([1], [0.5]))
        3.0
        """
        if law.mean.size != self.curvatures.size:
            raise InputError(f"The law has {law.mean.size} entries and the problem {self.curvatures.size}.")
        spread = self._hessian.diagonal_of_product(law._covariance)
        return sum_over_modes(spread, self.multiplicities) / 2 + self._loss_at(law.mean)

    def _loss_at(self, point: Array) -> float:
        shift = point - self._location
        return sum_over_modes(shift * self._hessian.apply(shift), self.multiplicities) / 2

    def __repr__(self) -> str:
        return summary(
            f"Quadratic from a {self.kind}, d = {self.dim:,}",
            {
                "curvatures": self.curvatures,
                "policy": str(self.policy),
                "Lanczos probes": self._curvature.probe_count,
                "minimum": self.minimum,
                "center": self.center if self.center_norm is None else f"of norm {self.center_norm:.6g}",
                "samples": self.samples,
                "noise": "C = H" if self.noise is None else self.noise,
            },
        )


def require_problem(problem: object) -> None:
    if not isinstance(problem, Quadratic):
        raise InputError(
            f"Expected a Quadratic, got a {type(problem).__name__}. Build one with Quadratic.from_matrix, "
            "from_diagonal or from_spectrum, or with load_quadratic."
        )
