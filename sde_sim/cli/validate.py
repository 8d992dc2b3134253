"""`sde-sim validate`."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any

from typer import Exit, Option

from sde_sim._support import checks as check
from sde_sim.integrate.backends import BACKENDS
from sde_sim.verdict.evidence import worst

from .options import STATUS, OptionalFile, Reading, Running, Theory, Training, with_groups
from .output import Output


@dataclass
class Solving:
    tolerance: Annotated[float, Option(help="On variance ratios, and on the mean in standard deviations.")] = 0.05
    dt: Annotated[float | None, Option(help="The step size. By default its bias is a fifth of the tolerance.")] = None
    method: Annotated[str, Option(metavar="euler|exact", help="Euler-Maruyama, or the exact transition.")] = "euler"
    shortcut: Annotated[bool, Option(help="Let a stiff or large problem take a shortcut, which is named.")] = True
    backend: Annotated[str, Option(metavar="|".join([*BACKENDS, "auto"]), help="auto: the fastest present.")] = "numba"
    device: Annotated[str | None, Option(help="A torch device, such as cuda, for torchsde, triton or auto.")] = None
    dtype: Annotated[str, Option(metavar="float64|float32", help="The working precision.")] = "float64"


@with_groups
def validate(
    *,
    file: OptionalFile = None,
    training: Training,
    theory: Theory,
    reading: Reading,
    running: Running,
    solving: Solving,
    output: Output,
) -> None:
    """Simulate the SDEs and test them against Lemma 4."""
    from sde_sim.report.records import document
    from sde_sim.validation.page import finding_record, findings_page
    from sde_sim.validation.study import study

    optimizers = training.optimizers()
    assumptions = theory.arguments()
    seed = output.chosen_seed()
    check.tolerance(solving.tolerance, "--tolerance")
    source, problem = reading.load(file, solving.device)
    output.prepare("validate", file)
    options: dict[str, Any] = asdict(running) | asdict(solving) | {"shortcut": "auto" if solving.shortcut else None}
    run_options = {name: value for name, value in options.items() if name != "tolerance"} | {"rng": seed}
    findings = [
        study(problem, optimizer, **assumptions, tolerance=solving.tolerance, run_options=run_options)
        for optimizer in optimizers
    ]
    settings = {"file": file, **asdict(training), **assumptions, **asdict(reading), **options, "seed": seed}
    settings["samples"] = findings[0].bound.samples
    record = document("validate", problem, settings, [finding_record(finding) for finding in findings])
    output.deliver("validate", findings_page(source, problem, findings, seed), record, settings)
    raise Exit(STATUS[worst(*(finding.comparison.verdict for finding in findings if finding.comparison is not None))])
