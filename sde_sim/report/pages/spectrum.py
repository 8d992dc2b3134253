"""The page of `spectrum`."""

from sde_sim.analysis.spectrum import SpectrumSummary
from sde_sim.problems import Quadratic
from sde_sim.report.plots.spectra import spectrum

from .page import Page, Panel

_LABELS = {"below_one": "below 1 in size", "negative": "negative", "zero": "zero"}


def spectrum_page(source: str, problem: Quadratic, summary: SpectrumSummary) -> Page:
    errors = summary.standard_errors
    shares = {name: f"{100 * share:.6g}%" for name, share in summary.shares.items()}
    lanczos = (
        f"From {summary.probes} Lanczos probe(s). One node stands for all the eigenvalues near it, so the shares that "
        "are negative or zero can be far off, beyond the error across probes."
    )
    return Page(
        answer=f"{shares['below_one']} of the eigenvalues are below 1 in size.",
        lines=[
            f"Hessian: {source}, d = {problem.dim:,}",
            f"Eigenvalues from {summary.lowest:.4g} to {summary.highest:.4g}",
        ],
        header=["Eigenvalues", "share"],
        rows=[
            [label, shares[name] + (f" +/- {100 * errors[name]:.2g}%" if errors else "")]
            for name, label in _LABELS.items()
        ],
        notes=[lanczos] * bool(summary.probes),
        panels=[
            Panel(lambda ax: spectrum(problem, ax=ax), source),
            Panel(lambda ax: spectrum(problem, cumulative=True, ax=ax), source),
        ],
        caption="The density of the eigenvalues, and the share that lies below each size.",
    )
