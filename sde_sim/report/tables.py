"""Results as text for a terminal. Our own words are ASCII, so that any console shows them."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..analysis.bounds import Bound
from ..analysis.findings import AGREE, DISAGREE, INCONCLUSIVE
from ..analysis.spectrum import SpectrumSummary
from ..optimizers import Optimizer
from ..problems import Quadratic
from ..studies.reality import Reality
from ..studies.validation import Finding
from .records import notes

_STYLES = {AGREE: "bold green", DISAGREE: "bold red", INCONCLUSIVE: "bold yellow"}


def print_table(
    lines: Sequence[str], header: Sequence[str], rows: Sequence[Sequence[str]], after: Sequence[str]
) -> None:
    """Lines, a table whose first column holds labels, and more lines. Nothing is read as markup."""
    table = Table(box=None, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(Text(title), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(cell, style=_STYLES.get(cell, "")) for cell in row))
    console = Console(highlight=False)
    for part in (*map(Text, lines), "", table, *([""] if after else []), *map(Text, after)):
        console.print(part)


def describe(source: str, problem: Quadratic) -> list[str]:
    policy = str(problem.policy)
    return [f"Hessian: {source}, d = {problem.dim:,}", *([f"Curvatures: {policy}"] if policy else [])]


def _settings(optimizer: Optimizer, seed: int | None) -> str:
    settings = f"lr {optimizer.lr:g}, weight decay {optimizer.weight_decay:g}, batch size {optimizer.batch_size}"
    return f"Settings: {settings}" + ("" if seed is None else f", seed {seed}")


def print_spectrum(source: str, problem: Quadratic, summary: SpectrumSummary, *, hint: bool) -> None:
    lines = [
        f"Hessian: {source}, d = {problem.dim:,}",
        f"Eigenvalues from {summary.lowest:.4g} to {summary.highest:.4g}",
    ]
    labels, errors = {"below_one": "below 1 in size", "negative": "negative", "zero": "zero"}, summary.standard_errors
    rows = [
        [label, f"{100 * summary.shares[name]:.6g}%" + (f" +/- {100 * errors[name]:.2g}%" if errors else "")]
        for name, label in labels.items()
    ]
    lanczos = (
        f"From {summary.probes} Lanczos probe(s). One node stands for all the eigenvalues near it, so the shares that "
        "are negative or zero can be far off, beyond the error across probes."
    )
    after = [lanczos] * bool(summary.probes) + ["Add --out DIR for the density plot."] * hint
    print_table(lines, ["Eigenvalues", "share"], rows, after)


def print_reality(source: str, problem: Quadratic, results: Sequence[Reality], seed: int) -> None:
    title = "How far is each model from where the real optimizer settles?"
    rows, after = [], ["Ratios are over all directions. The mean's error is in measured standard deviations."]
    for result in results:
        label = result.optimizer.label
        rows.append([f"{label}, measured", "", "", f"{result.excess_loss:.4g}", f"{result.kl:.5g}"])
        after.append(
            "{}: {paths:,} paths x {steps:,} steps, variances +/- {:.1%}.".format(
                label, result.sampling_error, **result.run
            )
        )
        after += [f"{label}: {result.warning}"] if result.warning else []
        for account in result.accounts:
            if account.refusal:
                rows.append([f"  {account.model}", "see below", "", "", ""])
                after.append(f"{label}, {account.model}: {account.refusal}")
            else:
                ratios, error = (
                    f"{account.lowest_ratio:.2f} to {account.highest_ratio:.2f}",
                    f"{account.mean_error:.2f} sd",
                )
                rows.append([f"  {account.model}", ratios, error, f"{account.excess_loss:.4g}", f"{account.kl:.5g}"])
    header = ["", "variance / measured", "mean's error", "excess loss", "KL"]
    print_table([title, *describe(source, problem), _settings(results[0].optimizer, seed)], header, rows, after)


def print_findings(source: str, problem: Quadratic, findings: Sequence[Finding], seed: int | None) -> None:
    first = findings[0]
    reference = "Lemma 4" if first.is_lemma4 else f'the stationary law of the "{first.model}" model'
    lines = [
        f"Does the simulated SDE settle where {reference} says?" if first.run else f"PAC-Bayes bounds from {reference}",
        *describe(source, problem),
        _settings(first.optimizer, seed),
    ]
    columns = [_simulation_rows(finding) + _closed_form_rows(finding, problem) for finding in findings]
    rows = [[cells[0][0], *(value for _, value in cells)] for cells in zip(*columns, strict=True)]
    remarks = [_remarks(finding) for finding in findings]
    shared = [remark for remark in remarks[0] if all(remark in others for others in remarks) and len(remarks) > 1]
    after = [
        f"{f.optimizer.label}: {r}" for f, own in zip(findings, remarks, strict=True) for r in own if r not in shared
    ]
    after += shared
    after.append(
        "This describes the paper's SDE, not torch.optim. For that, run: sde-sim reality"
        if first.model != "self-consistent"
        else "This describes an SDE. For torch.optim itself, run: sde-sim reality"
    )
    print_table(lines, ["", *(finding.optimizer.label for finding in findings)], rows, after)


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


def _closed_form_rows(finding: Finding, problem: Quadratic) -> list[tuple[str, str]]:
    bound, estimate = finding.bound, finding.kl_simulated
    distance = f"{finding.mean_distance:.3g} ({finding.mean_distance_sd:.3g} sd)"
    rows = [
        ("Mean's distance from the paper's x*", distance if problem.center is None else "center given"),
        (f"PAC-Bayes (n = {bound.samples:,}, {100 * (1 - bound.failure_probability):g}% confidence)", ""),
        ("  prior variance", f"{bound.prior_variance:.4g}"),
        ("  KL, closed form", f"{bound.kl:.6g}"),
    ]
    if problem._probes is not None:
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
    run, check = finding.run, finding.comparison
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
