"""`sde-sim spectrum`."""

from dataclasses import asdict

from .groups import with_groups
from .options import Reading, RequiredFile
from .output import Output


@with_groups
def spectrum(file: RequiredFile, reading: Reading, output: Output) -> None:
    """The shares of eigenvalues below 1, negative and zero. With --out, their density as a figure."""
    from sde_sim.analysis.spectrum import summarise_spectrum
    from sde_sim.report.pages.spectrum import spectrum_page
    from sde_sim.report.records import document

    source, problem = reading.load(file)
    output.prepare("spectrum", file)
    summary = summarise_spectrum(problem)
    settings = {"file": file, **asdict(reading)}
    record = document("spectrum", problem, settings, [asdict(summary)])
    output.deliver("spectrum", spectrum_page(source, problem, summary), record, settings)
