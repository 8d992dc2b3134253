"""The report and the JSON records of `sde-sim reality`."""

from collections import defaultdict
from dataclasses import asdict
from functools import partial
from typing import Any

from sde_sim.optimizers.base import optimizer_title
from sde_sim.problems import Quadratic
from sde_sim.report.page import Page, Panel, describe, describe_settings

from .plot import models_against_optimizer, variances
from .reality import Measured, Reality

_MEANINGS = {
    "paper": "the SDE of Lemma 4, which takes Adam's second moment v to be the Hessian H.",
    "diagonal": "the same SDE with v the diagonal of H, as Adam scales each coordinate alone.",
    "self-consistent": "a linear SDE with v fixed where the real optimizer's settles.",
    "nonlinear": "an SDE in which Adam's momentum and v move too; it is simulated.",
    "predict": "no SDE: the real update, linearised about where it settles.",
}


def reality_page(source: str, problem: Quadratic, results: Reality) -> Page:
    first = results[0]
    unsettled = " But the run had not settled: see the notes." if any(result.warning for result in results) else ""
    lines = [*describe(source, problem), describe_settings(first.optimizer, results.seed)]
    notes = [*dict.fromkeys(result.note for result in results if result.note)]
    notes += [note for result in results for note in _notes(result)]
    if all(account.refusal for result in results for account in result.accounts):
        title = optimizer_title(first.optimizer)
        return Page(
            answer=f"No model here covers {title}. Measured, its excess loss is {first.excess_loss:.4g}.{unsettled}",
            lines=lines,
            header=["", "excess loss", "KL"],
            rows=[[row[0], *row[-2:]] for row in map(_measured_row, results)],
            notes=notes,
            panels=[Panel(lambda ax: variances(problem, first.estimate, label=f"{title}, measured", ax=ax), source)],
            caption="The measured variance along each eigenvector of the Hessian.",
        )
    return Page(
        answer=f"Of the real optimizer's variance, the paper's SDE gives {_range(results, 'paper')}, "
        f"and predict gives {_range(results, 'predict')}.{unsettled}",
        lines=lines,
        header=["", "variance / measured", "mean's error", "excess loss", "KL"],
        rows=[row for result in results for row in _rows(result)],
        notes=[
            *(f"{account.model}: {_MEANINGS[account.model]}" for account in first.accounts),
            "Ratios are over all directions. The mean's error is in measured standard deviations.",
            *notes,
        ],
        panels=[Panel(partial(models_against_optimizer, results.results), source)],
        caption="Each line runs from the lowest direction to the highest. The grey band is 5% to either side.",
    )


def _measured_row(result: Measured) -> list[str]:
    return [f"{optimizer_title(result.optimizer)}, measured", "", "", f"{result.excess_loss:.4g}", f"{result.kl:.5g}"]


def _rows(result: Measured) -> list[list[str]]:
    rows = [_measured_row(result)]
    for account in result.accounts:
        if account.refusal:
            rows.append([f"  {account.model}", "see below", "", "", ""])
        else:
            errors = f"{account.lowest_ratio:.2f} to {account.highest_ratio:.2f}", f"{account.mean_error:.2f} sd"
            rows.append([f"  {account.model}", *errors, f"{account.excess_loss:.4g}", f"{account.kl:.5g}"])
    return rows


def _notes(result: Measured) -> list[str]:
    title = optimizer_title(result.optimizer)
    refusing = defaultdict(list)
    for account in result.accounts:
        if account.refusal:
            refusing[account.refusal].append(account.model)
    lengths = f"{result.run['paths']:,} paths x {result.run['steps']:,} steps"
    lengths += f" with {result.run['shortcut']}" if result.run["shortcut"] else ""
    return [
        f"{title}: {lengths}, variances +/- {result.sampling_error:.1%}.",
        *([f"{title}: {result.shape}"] if result.shape else []),
        *([f"{title}: {result.warning}"] if result.warning else []),
        *(f"{title}, {', '.join(models)}: {refusal}" for refusal, models in refusing.items()),
    ]


def _range(results: Reality, model: str) -> str:
    """Return, in words, the range of one model's variance ratios over all the optimizers."""
    accounts = [account for result in results for account in result.accounts if account.model == model]
    ends = [end for account in accounts for end in (account.lowest_ratio, account.highest_ratio) if end is not None]
    return f"{min(ends):.2f} to {max(ends):.2f} times" if ends else "no answer"


def reality_record(result: Measured) -> dict[str, Any]:
    names = "run", "sampling_error", "warning", "note", "excess_loss", "kl"
    numbers = {name: getattr(result, name) for name in names}
    if result.shape is not None:
        numbers |= {name: values.tolist() for name, values in vars(result.shape).items()}
    return {"optimizer": result.optimizer.name, **numbers, "models": [*map(asdict, result.accounts)]}
