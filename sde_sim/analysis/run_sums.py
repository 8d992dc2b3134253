"""Quadratic functions of a run's law, with standard errors from its groups of paths."""

import numpy as np

from sde_sim.problems import Quadratic
from sde_sim.simulation import Run


def trace_and_loss(run: Run, problem: Quadratic) -> dict[str, float]:
    moments = run._moments
    variances, deviations = moments.variances_along(problem._curvature.axes)
    counts = np.ones(variances.size) if problem.multiplicities is None else problem.multiplicities
    slope = counts * problem._loss.gradient(run.estimate.mean)
    loss_deviations = deviations @ (counts * problem.curvatures) / 2 + moments.mean_errors @ moments.axes.into(slope)
    known = 1.0 if moments.groups > 1 else np.nan
    return {
        "trace_simulated": float(variances @ counts),
        "trace_standard_error": known * float(np.linalg.norm(deviations @ counts)),
        "excess_loss_simulated": problem.excess_loss(run.estimate),
        "excess_loss_standard_error": known * float(np.linalg.norm(loss_deviations)),
    }
