"""What a bound and a sweep's other variables need of a law."""

import numpy as np

from sde_sim._support.checks import Array
from sde_sim._support.memory import slices
from sde_sim.laws.gaussian import GaussianLaw
from sde_sim.optimizers import OptimizerSettings, Theory
from sde_sim.pac_bayes.divergence import kl_statistics
from sde_sim.problems import QuadraticLoss
from sde_sim.theory.lemma4 import modal_law
from sde_sim.theory.models import is_modal, with_models_noise

SUMS = ("log_determinant", "trace", "squared_mean", "spread_loss", "mean_loss", "relaxation_time")
PROBE_SUMS = ("probe_log_variance", "probe_covariance", "probe_trace_variance")  # of the estimates of ln det and trace


def scales(model: str) -> bool:
    """Whether lr and the batch size enter only as the factor lr / batch_size on the covariance."""
    return model in ("paper", "diagonal")


def has_modal_sums(problem: QuadraticLoss, optimizer: OptimizerSettings, model: str, noise: str | None) -> bool:
    covered = Theory.SDE in optimizer.theories and not optimizer.shuffles
    return covered and is_modal(with_models_noise(problem, model, noise), optimizer, model)


def modal_sums(problem: QuadraticLoss, optimizer: OptimizerSettings, decays: Array) -> dict[str, Array]:
    """For each weight decay, at lr / batch_size = 1. It is NaN where nothing confines the paths."""
    sigma = problem.curvatures
    location = problem.location
    counts = np.ones(sigma.size) if problem.multiplicities is None else problem.multiplicities
    squares = counts * np.square(problem.curvature.axes.into(location))
    membership = _membership(problem)
    sums = {name: np.full(decays.size, np.nan) for name in SUMS + PROBE_SUMS}
    confined = np.flatnonzero((decays > 0) | (sigma.min() > 0))
    for part in slices(confined.size, max(2**15 // sigma.size, 1)):
        rows = confined[part]
        variances, shrinkage, rates = modal_law(sigma, optimizer, decays[rows, None])
        with np.errstate(divide="ignore"):
            logs = np.log(variances)
        moved = problem.minimum is not None and location.any()
        found = (
            logs @ counts,
            variances @ counts,
            np.square(shrinkage) @ squares if moved else squares.sum(),
            variances @ (counts * sigma) / 2,
            np.square(1 - shrinkage) @ (squares * sigma) / 2 if moved else 0.0,
            1 / rates.min(axis=1),
        )
        for name, values in zip(SUMS, found, strict=True):
            sums[name][rows] = values
        for name, values in _probe_sums(membership, variances).items():
            sums[name][rows] = values
    return sums


def _membership(problem: QuadraticLoss) -> Array | None:
    """Each node's dimensions, in the column of its probe. None without several probes."""
    curvature = problem.curvature
    count = curvature.probe_count or 0
    if curvature.multiplicities is None or count < 2:
        return None
    return curvature.multiplicities[:, None] * np.eye(count)[curvature.probes]


def _probe_sums(membership: Array | None, variances: Array) -> dict[str, Array]:
    """For one law's variances, or for each row of them."""
    if membership is None:
        return {}
    probes = membership.shape[1]
    logs = np.log(np.where(variances > 0, variances, np.nan))
    a, b = (shares - shares.mean(axis=-1, keepdims=True) for shares in (logs @ membership, variances @ membership))
    return {
        name: product.sum(axis=-1) * probes / (probes - 1)
        for name, product in zip(PROBE_SUMS, (a * a, a * b, b * b), strict=True)
    }


def law_sums(problem: QuadraticLoss, law: GaussianLaw, relaxation_time: float) -> dict[str, float]:
    parts = kl_statistics(law)
    mean_loss = problem.excess_loss_at(law.mean)
    losses = (problem.excess_loss(law) - mean_loss, mean_loss)
    found = (parts.log_determinant, parts.trace, parts.squared_distance, *losses, relaxation_time)
    spreads = {name: float(value) for name, value in _probe_sums(_membership(problem), law.eigenvalues).items()}
    return dict(zip(SUMS, found, strict=True)) | spreads


def rescaled(sums: dict[str, Array], factor: Array, dim: int) -> dict[str, Array]:
    """For a covariance `factor` times as large."""
    powers = {"trace": 1, "spread_loss": 1, "probe_covariance": 1, "probe_trace_variance": 2}
    scaled = {name: values * factor ** powers.get(name, 0) for name, values in sums.items()}
    return scaled | {"log_determinant": sums["log_determinant"] + dim * np.log(factor)}
