"""The quadratic loss ½ (x − x*)ᵀ H (x − x*) and its gradient noise: where the main job starts.

`Quadratic` checks what the user gives, and holds it as a `QuadraticLoss`.
"""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.archive import Format
from sde_sim._support.checks import Array, Seed, frozen
from sde_sim._support.devices import Device, Precision, require_extra
from sde_sim._support.text import summary
from sde_sim.errors import InputError
from sde_sim.laws.gaussian import Gaussian, unwrap_gaussian
from sde_sim.linalg.lanczos import Quadrature

from .curvature import Curvature, CurvaturePolicy, SpectrumNodes, curvature_from_matrix, require_dense
from .least_squares import Examples
from .measurement import measure_operator
from .quadratic_loss import QuadraticLoss

if TYPE_CHECKING:
    import torch

FORMAT = Format("quadratic", 1)


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Quadratic:
    """A loss near its minimum, with Hessian H. Build one with a `from_` method, or with `load_quadratic`.

    The `from_` methods share the keywords below.

    Parameters
    ----------
    noise : array_like, optional
        The covariance C of one example's gradient, as a matrix or its diagonal. By default C = H.
    minimum : array_like, optional
        x*, the minimum without weight decay, by default zero. Weight decay pulls the mean of the weights from it.
    center : array_like, optional
        Instead of `minimum`, that mean itself, which is used as given. Trained weights are a center.
    center_norm : float, optional
        Instead of either, the center's length alone. The KL divergence needs no more.
    negative : {"abs", "clip", "error"}
        Whether a negative curvature is replaced by its size, set to zero, or refused.
    floor : float, optional
        Smaller curvatures are raised to this.
    samples : int, optional
        n, the number of training examples, for the bounds.

    Examples
    --------
    >>> Quadratic.from_matrix([[2, 1], [1, 2]], minimum=[1, 0]).curvatures
    array([1., 3.])
    """

    noise: Array | None
    samples: int | None
    _loss: QuadraticLoss

    def __post_init__(self) -> None:
        if self.noise is not self._loss.noise or self.samples != self._loss.samples:  # after dataclasses.replace
            vars(self).update(_loss=replace(self._loss, noise=self.noise, samples=self.samples))

    @classmethod
    def _from_loss(cls, loss: QuadraticLoss) -> Self:
        return cls(noise=loss.noise, samples=loss.samples, _loss=loss)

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
        """Build a quadratic from its Hessian.

        Parameters
        ----------
        hessian : array_like
            A symmetric matrix, dense or sparse. A sparse diagonal one is never made dense.
        noise, minimum, center, center_norm, negative, floor, samples
            See `Quadratic`.
        device : str or torch.device, optional
            A CUDA GPU on which to decompose a large matrix. The default is a tensor's own device.

        Examples
        --------
        >>> Quadratic.from_matrix([[2, 1], [1, 2]]).curvatures
        array([1., 3.])
        """
        curvature = curvature_from_matrix(hessian, negative, floor, device)
        loss = QuadraticLoss.checked(
            curvature, noise=noise, minimum=minimum, center=center, center_norm=center_norm, samples=samples
        )
        return cls._from_loss(loss)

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
        """Build a quadratic whose Hessian is diagonal in the optimizer's own coordinates.

        Parameters
        ----------
        values : array_like
            The Hessian's diagonal.
        noise, minimum, center, center_norm, negative, floor, samples
            See `Quadratic`.

        Examples
        --------
        >>> Quadratic.from_diagonal([0, 4], floor=0.5).curvatures
        array([0.5, 4. ])
        """
        curvature = Curvature.from_given(check.vector("values", values), negative, floor)
        loss = QuadraticLoss.checked(
            curvature, noise=noise, minimum=minimum, center=center, center_norm=center_norm, samples=samples
        )
        return cls._from_loss(loss)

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
        """Build a quadratic from its Hessian's eigenvalues alone.

        Parameters
        ----------
        values : array_like
            The eigenvalues. With `weights` they are Lanczos nodes, and may have a row for each probe.
        multiplicities : array_like, optional
            How often each eigenvalue occurs.
        weights : array_like, optional
            Instead of `multiplicities`, the weight of each Lanczos node.
        dim : int, optional
            The number of parameters, which `weights` need.
        noise, minimum, center, center_norm, negative, floor, samples
            See `Quadratic`. A vector has one entry for each value, which all its copies share. With multiplicities,
            `minimum` and `center` may also list every coordinate, in the order of the values.

        Examples
        --------
        >>> Quadratic.from_spectrum([0.01, 5], weights=[0.75, 0.25], dim=1000).multiplicities
        array([750., 250.])
        """
        nodes = SpectrumNodes.checked(values, multiplicities, weights, dim)
        if noise is not None:
            noise = nodes.select("noise (for a spectrum, one variance for each value)", noise)
        minimum, rotated_minimum = nodes.point_per_node("minimum", minimum)
        center, rotated_center = nodes.point_per_node("center", center)
        loss = QuadraticLoss.checked(
            nodes.curvature(negative, floor),
            noise=noise,
            minimum=minimum,
            center=center,
            center_norm=center_norm,
            samples=samples,
            rotated=rotated_minimum or rotated_center,
        )
        return cls._from_loss(loss)

    @classmethod
    def from_least_squares(cls, X: ArrayLike, y: ArrayLike) -> Self:
        """Build the loss F(x) = ‖X x − y‖² / (2n), whose Hessian is XᵀX / n.

        Its `minimum` is the least-squares solution of least norm, and its `noise` the gradient covariance there.
        `run_optimizer` draws real minibatches of the rows.

        Parameters
        ----------
        X : array_like
            The features, with a row for each of the n examples.
        y : array_like
            The n targets.

        Examples
        --------
        >>> Quadratic.from_least_squares([[1.0], [1.0]], [1.0, 3.0]).noise
        array([[1.]])
        """
        examples = Examples.checked(X, y)
        features = examples.features
        require_dense(features.shape[1])
        minimum = np.linalg.lstsq(features, examples.targets, rcond=None)[0]
        curvature = curvature_from_matrix(features.T @ features / len(features), "abs", None)
        loss = QuadraticLoss.checked(curvature, minimum=minimum, samples=len(features))
        return cls._from_loss(replace(loss, noise=frozen(examples.covariance(minimum)), examples=examples))

    @classmethod
    def from_operator(
        cls,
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
    ) -> Self:
        """Build a quadratic from products with its Hessian.

        Parameters
        ----------
        operator : scipy.sparse.linalg.LinearOperator or sparse matrix
            The Hessian, which must be symmetric.
        method : {"auto", "exact", "lanczos"}
            "exact" builds the matrix, and "lanczos" estimates the spectrum by stochastic Lanczos quadrature.
            "auto" is exact up to d = 3,000.
        probes, steps : int
            Lanczos starts from this many random vectors, and takes this many products from each.
        center, center_norm, negative, floor
            See `Quadratic`.
        progress : bool, optional
            Whether to show the progress on standard error. By default it is shown after two seconds.
        rng : int or numpy.random.Generator, optional
            The seed or the source of the probes.

        Examples
        --------
        >>> import scipy.sparse
        >>> Quadratic.from_operator(2 * scipy.sparse.identity(10**6), probes=1, rng=0).curvatures.round(9)
        array([2.])
        """
        loss = measure_operator(
            operator,
            quadrature=Quadrature.checked(method, probes, steps, rng),
            center=center,
            center_norm=center_norm,
            negative=negative,
            floor=floor,
            progress=progress,
        )
        return cls._from_loss(loss)

    @classmethod
    def from_torch(
        cls,
        model: torch.nn.Module,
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
        dtype: Precision | None = None,
        progress: bool | None = None,
        rng: Seed = None,
    ) -> Self:
        """Expand a PyTorch model's mean loss about its trainable weights. The model is left as it was.

        The exact matrix is worked out in float64, and comes with the gradient covariance and with the weights as its
        `center`. A Lanczos spectrum comes with their `center_norm`.

        Parameters
        ----------
        model : torch.nn.Module
            It is refused if its derivatives do not match finite differences of its loss.
        loss_fn : callable or None
            The loss is `loss_fn(model(inputs), targets)`. With None it is `model(**batch).loss`.
        data : tuple, Dataset or iterable of batches
            (inputs, targets), a Dataset, or batches such as a DataLoader gives. Inputs may be tuples or dicts.
        curvature : {"hessian", "gauss-newton"}
            The matrix to measure.
        mode : {"eval", "train"}
            "train" keeps dropout and batch statistics.
        method, probes, steps, progress, rng
            See `from_operator`.
        negative, floor
            See `Quadratic`.
        device : str or torch.device, optional
            Where to run the model, by default on its own device.
        dtype : {"float64", "float32"}, optional
            The precision in which to run it.

        Examples
        --------
        >>> import torch
        >>> model, data = torch.nn.Linear(1, 1, bias=False), (torch.tensor([[3.0]]), torch.tensor([[1.0]]))
        >>> Quadratic.from_torch(model, torch.nn.MSELoss(), data).hessian
        array([[18.]])
        """
        quadrature = Quadrature.checked(method, probes, steps, rng)
        require_extra("torch", "from_torch")
        from .pytorch.measurement import measure_model

        loss = measure_model(
            model,
            loss_fn,
            data,
            curvature=curvature,
            mode=mode,
            quadrature=quadrature,
            negative=negative,
            floor=floor,
            device=device,
            dtype=dtype,
            progress=progress,
        )
        return cls._from_loss(loss)

    @property
    def kind(self) -> str:
        """How H is known: as a "matrix", a "diagonal" or a "spectrum"."""
        return self._loss.curvature.kind

    @property
    def hessian(self) -> Array:
        """H after the `policy`: a matrix, or its diagonal where the problem has no matrix."""
        return self._loss.hessian.array

    @property
    def curvatures(self) -> Array:
        """The eigenvalues of H, after the `policy`."""
        return self._loss.curvatures

    @property
    def multiplicities(self) -> Array | None:
        """How many dimensions each of the curvatures stands for, or None if each stands for one."""
        return self._loss.multiplicities

    @property
    def policy(self) -> CurvaturePolicy:
        """What `negative` and `floor` did, and to which shares of the dimensions."""
        return self._loss.curvature.policy

    @property
    def minimum(self) -> Array | None:
        """x*, or None if a center was given."""
        return self._loss.minimum

    @property
    def center(self) -> Array | None:
        """The center, if one was given. If only its norm was, this is the point of that length with equal entries."""
        return self._loss.center

    @property
    def center_norm(self) -> float | None:
        """The center's length, if only that was given."""
        return self._loss.center_norm

    @property
    def dim(self) -> int:
        """The number of coordinates, multiplicities counted."""
        return self._loss.dim

    def gradient_covariance(self, x: ArrayLike) -> Array:
        """Return C(x), the covariance of one example's gradient, as a matrix or its diagonal.

        Parameters
        ----------
        x : array_like
            The weights. Only for least squares does C depend on them.

        Examples
        --------
        >>> Quadratic.from_least_squares([[1.0], [3.0]], [0.0, 0.0]).gradient_covariance([1.0])
        array([[16.]])
        """
        return self._loss.noise_at(check.vector("x", x, self.curvatures.size)).array

    def excess_loss(self, law: Gaussian) -> float:
        """Return E F(x) − F(x*) = ½ tr(H M) + ½ (μ − x*)ᵀ H (μ − x*). A center stands in for x*.

        Parameters
        ----------
        law : Gaussian
            The distribution N(μ, M) of the weights.

        Examples
        --------
        >>> Quadratic.from_diagonal([4]).excess_loss(Gaussian([1], [0.5]))
        3.0
        """
        return self._loss.excess_loss(unwrap_gaussian(law))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the problem to a versioned file, which `load_quadratic` reads back whole.

        Parameters
        ----------
        path : str or path-like
            The file's name, which must end in .npz.

        Examples
        --------
        >>> Quadratic.from_diagonal([1, 4]).save("problem.npz")
        """
        arrays = self._loss.defining_arrays()
        if self.samples:
            arrays["samples"] = self.samples
        if self._loss.checkpoint:
            arrays |= vars(self._loss.checkpoint)
        FORMAT.write(path, arrays)

    def __repr__(self) -> str:
        rows = {
            "curvatures": self.curvatures,
            "policy": str(self.policy),
            "Lanczos probes": self._loss.curvature.probe_count,
            "minimum": self.minimum,
            "center": self.center if self.center_norm is None else f"of norm {self.center_norm:.6g}",
            "samples": self.samples,
            "noise": "C = H" if self.noise is None else self.noise,
        }
        return summary(f"Quadratic from a {self.kind}, d = {self.dim:,}", rows)


def wrap_quadratic(loss: QuadraticLoss) -> Quadratic:
    return Quadratic(noise=loss.noise, samples=loss.samples, _loss=loss)


def unwrap_quadratic(problem: object) -> QuadraticLoss:
    if not isinstance(problem, Quadratic):
        raise InputError(
            f"Expected a Quadratic, got a {type(problem).__name__}. Build one with Quadratic.from_matrix, "
            "from_diagonal or from_spectrum, or with load_quadratic."
        )
    return problem._loss
