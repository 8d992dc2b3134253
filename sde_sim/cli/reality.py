"""`sde-sim reality`."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from sde_sim._support import checks as check

from .options import OptionalFile, Reading, Running, Training, with_groups
from .output import Output


@with_groups
def reality(
    *,
    file: OptionalFile = None,
    training: Training,
    prior_variance: Annotated[float, Option(help="The PAC-Bayes prior's variance.")] = 0.1,
    reading: Reading,
    running: Running,
    output: Output,
) -> None:
    """Run the real optimizer, and show how far each model is from it."""
    from sde_sim.report.records import document
    from sde_sim.validation.reality import reality as measure
    from sde_sim.validation.reality_page import reality_page, reality_record

    optimizers = training.optimizers()
    seed = output.chosen_seed()
    check.number("--prior-variance", prior_variance, above=0)
    source, problem = reading.load(file, shuffled=training.sampling == "shuffle")
    output.prepare("reality", file)
    results = measure(problem, optimizers, prior_variance=prior_variance, rng=seed, **asdict(running))
    settings = {"file": file, **asdict(training), "prior_variance": prior_variance, **asdict(reading)}
    settings |= asdict(running) | {"seed": seed}
    record = document("reality", problem, settings, [*map(reality_record, results)])
    output.deliver("reality", reality_page(source, problem, results), record, settings)
