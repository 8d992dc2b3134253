"""Quadratic functions of a run's law, with standard errors from its groups of paths."""

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.linalg import arrays as linear
from sde_sim.problems import Quadratic
from sde_sim.simulation import Run


def variances_along(run: Run, axes: Array | None) -> tuple[Array, Array]:
    """The variance along each column of `axes` (None for the coordinates), and each group's deviation in it."""
    moments, basis = run._moments, run._plan.basis
    if basis is not None:
        axes = basis.T if axes is None else basis.T @ axes
    if moments.covariance.ndim == 1:
        weights = None if axes is None else np.square(axes)
        return (
            (moments.covariance, moments.covariance_errors)
            if weights is None
            else (moments.covariance @ weights, moments.covariance_errors @ weights)
        )
    axes = np.eye(moments.mean.size) if axes is None else axes
    return (axes * (moments.covariance @ axes)).sum(axis=0), (axes * (moments.covariance_errors @ axes)).sum(axis=1)


def trace_and_loss(run: Run, problem: Quadratic) -> dict[str, float]:
    variances, deviations = variances_along(run, problem._basis)
    counts = np.ones(variances.size) if problem.multiplicities is None else problem.multiplicities
    slope = counts * linear.apply(problem.hessian, run.estimate.mean - problem._location)
    from_mean = run._moments.mean_errors @ (slope if run._plan.basis is None else slope @ run._plan.basis)
    known = 1.0 if run._moments.groups > 1 else np.nan
    return {
        "trace_simulated": float(variances @ counts),
        "trace_standard_error": known * float(np.linalg.norm(deviations @ counts)),
        "excess_loss_simulated": problem.excess_loss(run.estimate),
        "excess_loss_standard_error": known
        * float(np.linalg.norm(deviations @ (counts * problem.curvatures) / 2 + from_mean)),
    }
