"""The page of `validate` and `bound`."""

from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from typing import Any

from sde_sim.pac_bayes.bounds import Bound
from sde_sim.problems import Quadratic, QuadraticLoss, unwrap_quadratic
from sde_sim.report.page import Page, Panel, describe, describe_settings
from sde_sim.theory.models import INTEGRATOR_ONLY
from sde_sim.verdict.evidence import AGREE, DISAGREE, INCONCLUSIVE, worst

from .plot import simulated_against_closed_form
from .study import Finding

_ANSWERS = {
    AGREE: "Yes: the simulated SDE settles where {} says.",
    DISAGREE: "No: the simulated SDE does not settle where {} says.",
    INCONCLUSIVE: "Undecided: this run cannot tell whether the SDE settles where {} says.",
}
_INTEGRATOR_AGREES = "Only the integrator was tested, and it agrees with its own SDE's stationary law."


def findings_page(source: str, quadratic: Quadratic, findings: Sequence[Finding], seed: int | None) -> Page:
    problem = unwrap_quadratic(quadratic)
    first = findings[0]
    checks = [finding.comparison for finding in findings if finding.comparison is not None]
    reference = "Lemma 4" if first.is_lemma4 else f'the "{first.model}" model'
    columns = [_simulation_rows(finding) + _closed_form_rows(finding, problem) for finding in findings]
    remarks = {finding.optimizer.label: _remarks(finding) for finding in findings}
    shared = [
        r for r in remarks[first.optimizer.label] if len(remarks) > 1 and all(r in own for own in remarks.values())
    ]
    whose = "an" if first.model == "self-consistent" else "the paper's"
    scope = "one mode" if checks and checks[0].pooled else "all directions"
    caption = f"One point for each principal axis, or for 60 evenly spaced by rank. Bars are 99% limits for {scope}."
    answer = f"PAC-Bayes bounds from {reference}"
    if checks:
        verdict = worst(*(check.verdict for check in checks))
        integrator_only = any(finding.tested == "integrator" for finding in findings)
        answer = _INTEGRATOR_AGREES if integrator_only and verdict == AGREE else _ANSWERS[verdict].format(reference)
    return Page(
        answer=answer,
        lines=[*describe(source, quadratic), describe_settings(first.optimizer, seed)],
        header=["", *remarks],
        rows=[[cells[0][0], *(value for _, value in cells)] for cells in zip(*columns, strict=True)],
        notes=[
            *(f"{label}: {remark}" for label, own in remarks.items() for remark in own if remark not in shared),
            *shared,
            *["No minimum was given, so x* is 0."] * (problem.curvature.has_basis and not problem.location_is_given),
            f"This describes {whose} SDE, not torch.optim. For that, run: sde-sim reality",
        ],
        panels=[
            Panel(partial(simulated_against_closed_form, findings, ratio), source) for ratio in (False, True) if checks
        ],
        caption=caption,
    )


def _simulation_rows(finding: Finding) -> list[tuple[str, str]]:
    if (check := finding.comparison) is None:
        return []
    measure = "  RMS error, less noise" if check.pooled else "  largest error in any direction"
    return [
        (f"Verdict ({'pooled, ' * check.pooled}99% confidence)", check.verdict),
        (f"Covariance (tolerance {100 * check.tolerance:g}%)", check.covariance_verdict),
        (measure, f"{check.rms_relative_error if check.pooled else check.max_relative_error:.1%}"),
        ("  sampling error" + " of one mode" * check.pooled, f"+/- {check.sampling_error:.1%}"),
        ("  step-size bias", f"{check.step_bias:.1%}"),
        (f"Mean (tolerance {check.tolerance:g} sd)", check.mean_verdict),
        (measure, f"{check.mean_error:.3f} sd"),
        *([("  at most", f"{check.mean_interval[1]:.3f} sd")] if check.mean_interval else []),
    ]


def _closed_form_rows(finding: Finding, problem: QuadraticLoss) -> list[tuple[str, str]]:
    bound = finding.bound
    estimate = finding.kl_simulated
    distance = f"{finding.mean_distance:.3g} ({finding.mean_distance_sd:.3g} sd)"
    rows = [
        ("Mean's distance from the paper's x*", distance if problem.center is None else "center given"),
        (f"PAC-Bayes (n = {bound.samples:,}, {100 * (1 - bound.failure_probability):g}% confidence)", ""),
        ("  prior variance", f"{bound.prior_variance:.4g}"),
        ("  KL, closed form", f"{bound.kl:.6g}"),
    ]
    if problem.curvature.probe_count:
        rows.append(("    error across probes", f"+/- {error:.2g}" if (error := bound.kl_standard_error) else "none"))
    if finding.run:
        rows += [
            ("  KL, simulated", f"{estimate.value:.6g} +/- {estimate.standard_error:.2g}" if estimate else "see below"),
            ("    of which step-size bias", f"{estimate.step_bias:.2g}" if estimate else ""),
        ]
    else:
        rows += [
            ("    from the mean", f"{bound.kl_mean:.6g}"),
            ("    from the covariance", f"{bound.kl_covariance:.6g}"),
            ("  err term", f"{finding.err_term:.6g}"),
            ("  bound as the paper prints it", _bound_text(finding.printed)),
        ]
    if bound.union_penalty:
        rows.append(("  price of choosing the prior", f"{bound.union_penalty:.3g}"))
    rows.append(("  bound on test minus training risk", _bound_text(bound)))
    return rows + ([("  bound on test risk", _bound_text(finding.certificate))] if finding.certificate else [])


def _bound_text(bound: Bound) -> str:
    return f"{bound.value:.4g}" + (" (vacuous)" if bound.vacuous else "")


def _remarks(finding: Finding) -> list[str]:
    run = finding.run
    check = finding.comparison
    if run is None or check is None:
        return notes(finding)
    plain = "plain Euler steps" if run["method"] == "euler" else "exact steps"
    steps = f"steps, shortcut: {run['shortcut']}" if run["shortcut"] else plain
    return [
        "{paths:,} paths x {steps:,} {0} ({backend} on {device}, {seconds:.1f} s).".format(steps, **run),
        *([check.reason] if check.verdict != AGREE or check.pooled else []),
        *([f"{check.pinned:,} modes are pinned (zero variance) and were left out."] if check.pinned else []),
        *notes(finding),
    ]


def finding_record(finding: Finding) -> dict[str, Any]:
    bound = finding.bound
    record = {
        "optimizer": finding.optimizer.name,
        "reference": "lemma4" if finding.is_lemma4 else "lyapunov",
        "kl_closed_form": bound.kl,
        "kl_probe_error": bound.kl_standard_error,
        "kl_mean": bound.kl_mean,
        "kl_covariance": bound.kl_covariance,
        "samples": bound.samples,
        "prior_variance": bound.prior_variance,
        "union_penalty": bound.union_penalty,
        "gap_bound": bound.value,
        "vacuous": bound.vacuous,
        "printed_bound": finding.printed.value,
        "certificate": finding.certificate and finding.certificate.value,
        "err_term": finding.err_term,
        "excess_loss": finding.excess_loss,
        "mean_distance": finding.mean_distance,
        "mean_distance_sd": finding.mean_distance_sd,
        "notes": notes(finding),
    }
    if (comparison := finding.comparison) is None:
        return record
    estimate = finding.kl_simulated
    return {
        **record,
        **{field.name: getattr(comparison, field.name) for field in fields(comparison) if field.name[0] != "_"},
        "kl_simulated": estimate and estimate.value,
        "kl_standard_error": estimate and estimate.standard_error,
        "kl_step_bias": estimate and estimate.step_bias,
        "tested": finding.tested,
        "run": finding.run,
    }


def notes(finding: Finding) -> list[str]:
    return [
        note
        for note in (*finding.bound.notes, finding.kl_refusal, INTEGRATOR_ONLY * (finding.tested == "integrator"))
        if note
    ]
