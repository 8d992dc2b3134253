"""Every model against a run of the real optimizer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sde_sim._support.checks import Array
from sde_sim.analysis.pac_bayes.divergence import kl
from sde_sim.analysis.pac_bayes.kl_estimation import kl_estimate
from sde_sim.analysis.systematic import whitener
from sde_sim.analysis.verdict.comparison import compare
from sde_sim.errors import InputError, TooFewSamplesError
from sde_sim.laws.gaussian import Gaussian
from sde_sim.laws.process import OrnsteinUhlenbeck
from sde_sim.linalg import arrays as linear
from sde_sim.models import MODELS, predict, sde
from sde_sim.optimizers import Optimizer, require_optimizer
from sde_sim.problems import Quadratic
from sde_sim.simulation import run_optimizer, simulate

from .validation import run_settings


@dataclass(frozen=True, kw_only=True)
class Account:
    """One model's account of the optimizer, or its reason for giving none."""

    model: str
    refusal: str | None = None
    lowest_ratio: float | None = None  # of its variance to the measured one, over all directions
    highest_ratio: float | None = None
    mean_error: float | None = None  # in the worst direction, in measured standard deviations
    excess_loss: float | None = None
    kl: float | None = None


@dataclass(frozen=True, kw_only=True)
class Reality:
    optimizer: Optimizer
    run: dict[str, Any]
    sampling_error: float
    warning: str | None  # if the run had not settled
    excess_loss: float
    kl: float
    accounts: tuple[Account, ...]


def reality(problem: Quadratic, optimizer: Optimizer, *, prior_variance: float, **options: Any) -> Reality:
    """`options` are `run_optimizer`'s. Lengths, if given, count optimizer steps in the nonlinear SDE too."""
    require_optimizer(optimizer)
    run = run_optimizer(problem, optimizer, keep_final=False, **options)
    measured, check = run.estimate, compare(run, run.estimate)
    dt = optimizer.lr if options.get("steps") or options.get("burn_in") else None

    def law_of(model: str) -> Gaussian:
        process = sde(problem, optimizer, model=model)
        if isinstance(process, OrnsteinUhlenbeck):
            return process.stationary()
        # Noise of its own, so that it does not agree with the run by sharing its luck.
        own: dict[str, Any] = options | {"rng": np.random.default_rng([options["rng"], 1])}
        return simulate(process, dt=dt, keep_final=False, **own).estimate

    def account(model: str, build: Callable[[str], Gaussian]) -> Account:
        try:
            law = build(model)
        except InputError as error:
            return Account(model=model, refusal=str(error))
        ratios, mean_error = _discrepancy(law, measured)
        return Account(
            model=model,
            lowest_ratio=float(ratios.min()),
            highest_ratio=float(ratios.max()),
            mean_error=mean_error,
            excess_loss=problem.excess_loss(law),
            kl=kl(law, prior_variance=prior_variance),
        )

    try:
        divergence = kl_estimate(run, prior_variance=prior_variance).value
    except TooFewSamplesError:
        divergence = kl(measured, prior_variance=prior_variance)
    return Reality(
        optimizer=optimizer,
        run=run_settings(run),
        sampling_error=check.sampling_error,
        warning=check.reason if check.burn_in_error > check.tolerance / 5 else None,
        excess_loss=problem.excess_loss(measured),
        kl=divergence,
        accounts=(*(account(m, law_of) for m in MODELS), account("predict", lambda _: predict(problem, optimizer))),
    )


def _discrepancy(law: Gaussian, measured: Gaussian) -> tuple[Array, float]:
    shift = law.mean - measured.mean
    if law.is_diagonal and measured.is_diagonal:
        moving = measured.variances > 0
        variances = measured.variances[moving]
        return law.variances[moving] / variances, float(np.linalg.norm(shift[moving] / np.sqrt(variances)))
    whiten = whitener(measured)[0]
    return np.linalg.eigvalsh(whiten.T @ linear.product(law._operator, whiten)), float(np.linalg.norm(shift @ whiten))
