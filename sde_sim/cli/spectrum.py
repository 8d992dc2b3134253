"""`sde-sim spectrum`."""

from dataclasses import asdict

from .options import Reading, RequiredFile, with_groups
from .output import Output


@with_groups
def spectrum(file: RequiredFile, reading: Reading, output: Output) -> None:
    """The shares of eigenvalues below 1, negative and zero. With --out, their density as a figure."""
    from sde_sim.report.records import document
    from sde_sim.validation.spectrum import spectrum_page, summarise_spectrum

    source, problem = reading.load(file)
    output.prepare("spectrum", file)
    summary = summarise_spectrum(problem)
    settings = {"file": file, **asdict(reading)}
    record = document("spectrum", problem, settings, [asdict(summary)])
    output.deliver("spectrum", spectrum_page(source, problem, summary), record, settings)
