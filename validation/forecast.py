"""Forecasts against real training runs in plain PyTorch. The whole table takes about 40 minutes on one core."""

import pickle
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import recipes
import torch
from common import finish, parser, print_table
from matplotlib.figure import Figure
from plain_training import CHANGES, Checkpoint, Recipe, checkpoint, measure

import sde_sim as ss
from sde_sim._support.notes import Note, warnings_among

MEDIAN_ERROR = 0.10
WORST_ERROR = 0.25
GAIN_ERROR = 0.30
SHARE_WITHOUT_WARNING = 0.75
Result = TypeVar("Result")
Truth = dict[str, list[dict[str, float]]]


@dataclass(frozen=True)
class Case:
    """One forecast. Errors are at its marks, relative, and `beyond` is less one standard error of the measurement."""

    network: str
    change: str
    forecast: np.ndarray
    measured: np.ndarray
    measured_errors: np.ndarray
    errors: np.ndarray
    beyond: np.ndarray
    scores: np.ndarray  # in the two standard errors together
    notes: tuple[Note, ...]
    gain: tuple[float, float, float] | None  # of a cooldown: the forecast, the real difference in loss, its error

    @property
    def warns(self) -> bool:
        return bool(warnings_among(self.notes))

    @property
    def gain_beyond(self) -> float:
        gain, real, error = self.gain
        return max(abs(gain - real) - error, 0) / abs(real)


def kept(path: Path | None, work: Callable[[], Result]) -> Result:
    if path is not None and path.exists():
        return pickle.loads(path.read_bytes())
    result = work()
    if path is not None:
        path.write_bytes(pickle.dumps(result))
    return result


def trained(recipe: Recipe) -> tuple[Checkpoint, Truth]:
    start = checkpoint(recipe)
    return start, {name: measure(recipe, start, change) for name, change in CHANGES.items()}


def snapshot_of(recipe: Recipe, start: Checkpoint) -> ss.Snapshot:
    model, optimizer = start
    batches = {"batch_size": recipe.batch_size, "sampling": recipe.sampling}
    return ss.Snapshot.from_torch(model, recipe.loss, recipe.data(), optimizer, **batches, progress=False, rng=0)


def cases_of(network: str, recipe: Recipe, snapshot: ss.Snapshot, truth: Truth) -> list[Case]:
    save_steps = list(recipe.save_steps)
    tenth = snapshot.forecast(steps=1).least_scale
    cases = []
    for name, change in CHANGES.items():
        size = change.batch * recipe.batch_size
        curve = ss.forecast(snapshot, steps=save_steps[-1], lr_factor=change.factors(save_steps[-1]), batch_size=size)
        measured, errors = np.array([[found["noise"], found["noise_error"]] for found in truth[name]]).T
        little_left = (recipe.sampling == "shuffle") | (change.cooldown & np.equal(save_steps, save_steps[-1]))
        scale = np.maximum(measured, tenth * little_left)
        gap = curve.noise_loss[save_steps] - measured
        before, after = truth["constant"][-1], truth[name][-1]
        real = before["loss"] - after["loss"], np.hypot(before["loss_error"], after["loss_error"])
        cases.append(
            Case(
                network=network,
                change=name,
                forecast=curve.noise_loss[save_steps],
                measured=measured,
                measured_errors=errors / scale,
                errors=gap / scale,
                beyond=np.maximum(np.abs(gap) - errors, 0) / scale,
                scores=gap / np.hypot(errors, curve.standard_error[save_steps]),
                notes=curve.notes,
                gain=(curve.gain[-1], *real) if change.cooldown else None,
            )
        )
    return cases


def row_of(case: Case) -> list[str]:
    errors = [
        f"{100 * error:+.0f} ± {100 * own:.0f}" for error, own in zip(case.errors, case.measured_errors, strict=True)
    ]
    gain = "{:.2g} / {:.2g} ± {:.1g}".format(*case.gain) if case.gain else ""
    causes = [note.code + "!" * (note.severity == "unreliable") for note in case.notes]
    return [case.network, case.change, f"{case.measured[-1]:.2g}", *errors, gain, ", ".join(causes)]


def judged(cases: list[Case], least_share: float) -> list[str]:
    """Prints the totals, and returns the targets that they miss."""
    trusted = [case for case in cases if not case.warns]
    unnoted = [case for case in trusted if not case.notes]
    print(f"\n{len(trusted)} of {len(cases)} forecasts have no warning, and {len(unnoted)} no note at all.")
    if not trusted:
        return ["every forecast has a warning"]
    errors, beyond, scores = (
        np.abs([getattr(case, name) for case in trusted]) for name in ("errors", "beyond", "scores")
    )
    # The note on gain does not warn, as the noise loss holds.
    gains = [case.gain_beyond for case in unnoted if case.gain]
    print(f"Their error in the noise loss: median {np.median(errors):.1%}, worst {errors.max():.1%}.")
    print(f"Beyond the measurement's standard error: median {np.median(beyond):.1%}, worst {beyond.max():.1%}.")
    print(f"Within two standard errors, the forecast's and the measurement's together: {(scores < 2).mean():.0%}.")
    print(f"The worst gain of {len(gains)} cooldowns with no note, beyond the error: {max(gains, default=0):.1%} off.")
    targets = {
        f"the median error is over {MEDIAN_ERROR:.0%}": np.median(beyond) > MEDIAN_ERROR,
        f"the worst error is over {WORST_ERROR:.0%}": beyond.max() > WORST_ERROR,
        f"a cooldown's gain is over {GAIN_ERROR:.0%} off": max(gains, default=0) > GAIN_ERROR,
        f"under {least_share:.0%} have no warning": len(trusted) < least_share * len(cases),
    }
    return [words for words, missed in targets.items() if missed]


def figure_of(cases: list[Case]) -> Figure:
    figure = Figure(figsize=(5, 4.6), layout="constrained")
    ax = figure.add_subplot(xscale="log", yscale="log", xlabel="measured noise loss", ylabel="forecast noise loss")
    for warns, style in ((False, {"color": "#0072B2", "marker": "o"}), (True, {"color": "#D55E00", "marker": "x"})):
        points = [
            pair for case in cases if case.warns == warns for pair in zip(case.measured, case.forecast, strict=True)
        ]
        ax.scatter(*np.reshape(points, (-1, 2)).T, s=12, label="with a warning" if warns else "without one", **style)
    ax.axline((0.01, 0.01), (1, 1), color="0.5", linewidth=0.7, zorder=0)
    ax.legend()
    return figure


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--tuning", action="store_true", help="the runs that the notes' limits were set on instead")
    options.add_argument("--no-download", action="store_true", help="leave out the pretrained model")
    options.add_argument("--keep", type=Path, help="a folder that keeps the training runs for the next time")
    arguments = options.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", ss.AssumptionWarning)  # the table shows the notes
    everyday = recipes.EVERYDAY | ({} if arguments.no_download else recipes.PRETRAINED)
    troubled = recipes.TROUBLED
    if arguments.tuning:
        everyday, troubled = recipes.TUNING, {}
    if arguments.quick:
        everyday, troubled = recipes.QUICK, {}
    if arguments.keep:
        arguments.keep.mkdir(parents=True, exist_ok=True)
    cases = []
    for name, recipe in (everyday | troubled).items():
        file = arguments.keep and arguments.keep / f"{name}.pickle"
        start, truth = kept(file, lambda recipe=recipe: trained(recipe))
        cases += cases_of(name, recipe, snapshot_of(recipe, start), truth)
        print(f"Done: {name}", flush=True)
    save_steps = ["error at the first mark, %", "second", "last"]
    print_table(
        ["network", "change", "noise loss", *save_steps, "gain / real", "notes (! warns)"], [*map(row_of, cases)]
    )
    # The quick run is too young and too short for its gains to hold, and its notes say so.
    failures = judged(
        [case for case in cases if case.network in everyday], 0 if arguments.quick else SHARE_WITHOUT_WARNING
    )
    failures += [
        f"{case.network}, {case.change} has no warning" for case in cases if case.network in troubled and not case.warns
    ]
    finish(figure_of(cases), arguments.out / "forecast.png", [] if arguments.tuning else failures)


if __name__ == "__main__":
    main()
