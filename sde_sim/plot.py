"""Plots. Each takes Matplotlib axes as `ax`, or makes them, and returns them. Global settings are left alone."""

from .first_passage.plot import survival
from .forecasting.plots import forecast
from .report.figures import save
from .solver_orders.plot import orders
from .stability.page import twins
from .sweeps.plot import curves, heatmap, steps_to_target
from .validation.plot import paths, relaxation, variances
from .validation.spectrum import spectrum

__all__ = [
    "curves",
    "forecast",
    "heatmap",
    "orders",
    "paths",
    "relaxation",
    "save",
    "spectrum",
    "steps_to_target",
    "survival",
    "twins",
    "variances",
]
