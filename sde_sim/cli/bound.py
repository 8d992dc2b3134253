"""`sde-sim bound`."""

from dataclasses import asdict

from ..report.records import document, finding_record
from ..studies.validation import study
from .groups import with_groups
from .options import Output, Reading, RequiredFile, Theory, Training


@with_groups
def bound(file: RequiredFile, training: Training, theory: Theory, reading: Reading, output: Output) -> None:
    """PAC-Bayes bounds from the closed forms, without simulating."""
    from ..report.tables import print_findings

    optimizers, assumptions = training.optimizers(), theory.arguments()
    source, problem = reading.load(file)
    output.prepare()
    findings = [study(problem, optimizer, **assumptions) for optimizer in optimizers]
    settings = {"file": file, **asdict(training), **assumptions, **asdict(reading), "seed": output.seed}
    record = document("bound", problem, settings, [finding_record(finding) for finding in findings])
    if output.json:
        print(record)
    else:
        print_findings(source, problem, findings, None)
    output.save("bound", record)
