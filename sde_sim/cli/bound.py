"""`sde-sim bound`."""

from dataclasses import asdict

from .options import Reading, RequiredFile, Theory, Training, with_groups
from .output import Output


@with_groups
def bound(file: RequiredFile, training: Training, theory: Theory, reading: Reading, output: Output) -> None:
    """PAC-Bayes bounds from the closed forms, without simulating."""
    from sde_sim.report.records import document
    from sde_sim.validation.page import finding_record, findings_page
    from sde_sim.validation.study import study

    optimizers = training.optimizers()
    assumptions = theory.arguments()
    source, problem = reading.load(file)
    output.prepare("bound", file)
    findings = [study(problem, optimizer, **assumptions) for optimizer in optimizers]
    settings = {"file": file, **asdict(training), **assumptions, **asdict(reading), "seed": output.seed}
    settings["samples"] = findings[0].bound.samples
    record = document("bound", problem, settings, [finding_record(finding) for finding in findings])
    output.deliver("bound", findings_page(source, problem, findings, None), record, settings)
