"""A quadratic loss and its gradient noise, as the package works with it. This is the record inside `Quadratic`."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim.errors import InputError
from sde_sim.laws.gaussian import GaussianLaw, dimension, sum_over_modes
from sde_sim.linalg import Dense, Diagonal, Operator, as_operator

from .curvature import Curvature
from .least_squares import Examples, NoiseShape
from .problem import Problem


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """What is known beyond the curvature, where a quadratic was measured at a model's weights."""

    gradient: Array  # of the mean loss at those weights
    is_network: bool  # whether the model's outputs are nonlinear in the weights


@dataclass(frozen=True, eq=False, kw_only=True)
class QuadraticLoss(Problem):
    """The loss F(x) = ½ (x − p)ᵀ H (x − p) + g·(x − p), expanded about the point p = `location`.

    The user gives p in one of two senses. A *minimum* is x*, the minimum before weight decay, which then pulls the
    mean of the weights away from it. A *center* is that mean itself, as trained weights are. The gradient g is zero,
    except in a run about a center, which sets it to what balances the weight decay there.
    """

    curvature: Curvature
    location: Array
    is_center: bool = False
    location_is_given: bool = True  # If not, it is zero by default.
    center_norm: float | None = None  # If only this was given, `location` has that length and equal entries.
    rotated: bool = False  # whether only the location's length within each eigenspace of H was kept
    gradient_at_location: Array | float = 0.0
    noise: Array | None = None  # C, the covariance of one example's gradient at `location`; None stands for C = H
    examples: Examples | None = None  # With these, the noise is that of real minibatches, and not Gaussian.
    samples: int | None = None  # the number of training examples
    checkpoint: Checkpoint | None = None

    @classmethod
    def checked(
        cls,
        curvature: Curvature,
        *,
        noise: ArrayLike | None = None,
        minimum: ArrayLike | None = None,
        center: ArrayLike | None = None,
        center_norm: float | None = None,
        samples: int | None = None,
        rotated: bool = False,
    ) -> Self:
        """Build a loss from the keywords that `Quadratic` describes."""
        size = curvature.values.size
        if sum(value is not None for value in (minimum, center, center_norm)) > 1:
            raise InputError(
                "Give minimum (x*, before weight decay), center (the mean itself) or center_norm; not both."
            )
        if center_norm is not None:
            center_norm = check.number("center_norm", center_norm, least=0)
            center = center_norm / dimension(size, curvature.multiplicities) ** 0.5
        if center is None:
            location = check.vector("minimum", 0.0 if minimum is None else minimum, size)
        else:
            location = check.vector("center", center, size)
        return cls(
            curvature=curvature,
            location=location,
            is_center=center is not None,
            location_is_given=center is not None or minimum is not None,
            center_norm=center_norm,
            rotated=rotated,
            noise=None if noise is None else check.covariance_like("noise", noise, size),
            samples=None if samples is None else check.count("samples", samples),
        )

    @property
    def hessian(self) -> Operator:
        return self.curvature.operator

    @property
    def curvatures(self) -> Array:
        """The eigenvalues of H."""
        return self.curvature.values

    @property
    def multiplicities(self) -> Array | None:
        return self.curvature.multiplicities

    @property
    def dim(self) -> int:
        return dimension(self.curvatures.size, self.multiplicities)

    @property
    def minimum(self) -> Array | None:
        return None if self.is_center else self.location

    @property
    def center(self) -> Array | None:
        return self.location if self.is_center else None

    @property
    def only_norm_is_known(self) -> bool:
        """Whether `location` has the right length, but not the right entries."""
        return self.rotated or self.center_norm is not None

    @property
    def is_diagonal(self) -> bool:
        """Whether both H and C are diagonal, so that the coordinates are independent."""
        return self.hessian.is_diagonal and self.noise_covariance.is_diagonal

    def loss(self, points: Array) -> Array:
        shifts = points - self.location
        return np.asarray(((self.hessian.apply(shifts) / 2 + self.gradient_at_location) * shifts).sum(axis=-1))

    def gradient(self, points: Array) -> Array:
        return self.hessian.apply(points - self.location) + self.gradient_at_location

    def minibatch_gradient(self, points: Array, batch_size: int, rng: np.random.Generator) -> Array:
        if self.examples is not None:
            return np.divide(sum(self.examples.draw_gradients(points, rng) for _ in range(batch_size)), batch_size)
        noise = self._noise_root.apply(rng.standard_normal(points.shape))
        return self.gradient(points) + noise / math.sqrt(batch_size)

    def excess_loss_at(self, point: Array) -> float:
        """Return ½ (x − p)ᵀ H (x − p) at one point, with each mode counted as often as its multiplicity says."""
        shift = point - self.location
        return sum_over_modes(shift * self.hessian.apply(shift), self.multiplicities) / 2

    def excess_loss(self, law: GaussianLaw) -> float:
        """Return the mean of `excess_loss_at` under this law."""
        if law.mean.size != self.curvatures.size:
            raise InputError(f"The law has {law.mean.size} entries and the problem {self.curvatures.size}.")
        from_variance = sum_over_modes(self.hessian.diagonal_of_product(law.covariance), self.multiplicities) / 2
        return from_variance + self.excess_loss_at(law.mean)

    @property
    def noise_covariance(self) -> Operator:
        """C, the covariance of one example's gradient at `location`."""
        return self.hessian if self.noise is None else as_operator(self.noise)

    @cached_property
    def _noise_root(self) -> Operator:
        return as_operator(self.noise_covariance.root().array)

    def noise_at(self, x: Array, covariance: Operator | None = None) -> Operator:
        """Return C(x), or its mean over points that have this covariance about x. Only least squares' C varies."""
        if self.examples is None:
            return self.noise_covariance
        if covariance is None:
            return Dense(self.examples.covariance(x))
        return Dense(self.examples.covariance(x) + self.examples.curvature_noise(covariance))

    def noise_shape(self, x: Array) -> NoiseShape:
        if self.examples is not None:
            return self.examples.noise_shape(x)
        zero = Diagonal(np.broadcast_to(0.0, x.shape))
        return NoiseShape(zero, zero, zero)

    def with_noise(self, noise: str) -> Self:
        """Return this loss with its own noise ("problem"), or with Gaussian noise of covariance H ("hessian")."""
        if check.choice("noise", noise, ("hessian", "problem")) == "problem" or self.noise is None:
            return self
        return replace(self, noise=None, examples=None)

    def defining_arrays(self) -> dict[str, ArrayLike]:
        """Return all that determines the stationary laws, under the keys of the stored format.

        The Hessian is the one that was given, from before the curvature policy. A sweep's store hashes these.
        """
        arrays = {
            "kind": self.curvature.kind,
            "given": self.curvature.given,
            "counts": self.multiplicities,
            "probes": self.curvature.probes,
            "noise": self.noise,
            "minimum": self.minimum if self.location_is_given else None,
            "center": self.center if self.center_norm is None else None,
            "center_norm": self.center_norm,
            "rotated": self.rotated or None,
            "negative": self.curvature.policy.negative,
            "floor": self.curvature.policy.floor,
            **(vars(self.examples) if self.examples else {}),
        }
        return {key: array for key, array in arrays.items() if array is not None}
