"""The page of `reality`."""

from collections.abc import Sequence
from functools import partial

from sde_sim.problems import Quadratic
from sde_sim.report.plots.checks import models_against_optimizer
from sde_sim.studies.reality import Reality

from .page import Page, Panel, describe, describe_settings


def reality_page(source: str, problem: Quadratic, results: Sequence[Reality], seed: int) -> Page:
    rows, notes = [], ["Ratios are over all directions. The mean's error is in measured standard deviations."]
    for result in results:
        label, run = result.optimizer.label, result.run
        rows.append([f"{label}, measured", "", "", f"{result.excess_loss:.4g}", f"{result.kl:.5g}"])
        notes.append(
            f"{label}: {run['paths']:,} paths x {run['steps']:,} steps, variances +/- {result.sampling_error:.1%}."
        )
        notes += [f"{label}: {result.warning}"] if result.warning else []
        for account in result.accounts:
            if account.refusal:
                rows.append([f"  {account.model}", "see below", "", "", ""])
                notes.append(f"{label}, {account.model}: {account.refusal}")
            else:
                errors = f"{account.lowest_ratio:.2f} to {account.highest_ratio:.2f}", f"{account.mean_error:.2f} sd"
                rows.append([f"  {account.model}", *errors, f"{account.excess_loss:.4g}", f"{account.kl:.5g}"])
    unsettled = " But the run had not settled: see the notes." * any(result.warning for result in results)
    return Page(
        answer=f"Of the real optimizer's variance, the paper's SDE gives {_range(results, 'paper')}, "
        f"and predict gives {_range(results, 'predict')}.{unsettled}",
        lines=[*describe(source, problem), describe_settings(results[0].optimizer, seed)],
        header=["", "variance / measured", "mean's error", "excess loss", "KL"],
        rows=rows,
        notes=notes,
        panels=[Panel(partial(models_against_optimizer, results), source)],
        caption="Each line runs from the lowest direction to the highest. The grey band is 5% to either side.",
    )


def _range(results: Sequence[Reality], model: str) -> str:
    accounts = [account for result in results for account in result.accounts if account.model == model]
    ends = [end for account in accounts for end in (account.lowest_ratio, account.highest_ratio) if end is not None]
    return f"{min(ends):.2f} to {max(ends):.2f} times" if ends else "no answer"
