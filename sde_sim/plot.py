"""Plots. Each takes Matplotlib axes as `ax`, or makes them, and returns them. Global settings are left alone."""

from .report.plots.escapes import survival
from .report.plots.forecasts import forecast
from .report.plots.grids import curves, heatmap
from .report.plots.laws import paths, relaxation, variances
from .report.plots.saving import save
from .report.plots.spectra import spectrum
from .report.plots.twins import twins

__all__ = ["curves", "forecast", "heatmap", "paths", "relaxation", "save", "spectrum", "survival", "twins", "variances"]
