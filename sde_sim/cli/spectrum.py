"""`sde-sim spectrum`."""

from dataclasses import asdict

from ..analysis.spectrum import summarise_spectrum
from ..report.records import document
from .groups import with_groups
from .options import Output, Reading, RequiredFile


@with_groups
def spectrum(file: RequiredFile, reading: Reading, output: Output) -> None:
    """The shares of eigenvalues below 1, negative and zero. With --out, their density as a figure."""
    from ..report.tables import print_spectrum

    source, problem = reading.load(file)
    output.prepare()
    summary = summarise_spectrum(problem)
    record = document("spectrum", problem, {"file": file, **asdict(reading)}, [asdict(summary)])
    if output.json:
        print(record)
    else:
        print_spectrum(source, problem, summary, hint=output.out is None)
    if output.out is not None:
        from ..report.figures import spectrum_figure

        output.save("spectrum", record, spectrum_figure(source, problem))
