"""A Hessian's spectrum."""

from typing import TYPE_CHECKING

import numpy as np
import scipy

from sde_sim.problems import Quadratic, require_problem

from .style import axes_or_new, remember

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def spectrum(problem: Quadratic, *, cumulative: bool = False, ax: "Axes | None" = None) -> "Axes":
    """The density of the eigenvalues as given, smoothed, as in the paper's Figure 1.

    `cumulative` shows instead the share that lies below each size, which resolves the bulk near zero.

    >>> spectrum(Quadratic.from_spectrum([0.01, 5], multiplicities=[99, 1])).get_ylabel()
    'density'
    """
    require_problem(problem)
    ax = axes_or_new(ax)
    values = problem._curvature.signed
    masses = (
        np.broadcast_to(1.0 if problem.multiplicities is None else problem.multiplicities, values.shape) / problem.dim
    )
    if cumulative:
        sizes = np.abs(values)
        top = 2 * max(sizes.max(), 1.0)
        grid = np.geomspace(max(sizes[sizes > 0].min(initial=1.0) / 2, 1e-12 * top), top, 600)
        shares = 100 * np.cumsum(np.histogram(sizes, np.concatenate([[0], grid]), weights=masses)[0])
        remember(ax.plot(grid, shares, color="0.2")[0], "share below", x=grid, y=shares)
        ax.axvline(1, color="0.6", linestyle="--", linewidth=0.8)
        ax.set(xscale="log", xlabel="|eigenvalue|", ylabel="share below, %", ylim=(-2, 102))
        return ax
    margin = 0.05 * (np.ptp(values) or np.abs(values).max() or 1.0)
    heights, edges = np.histogram(values, 1200, (values.min() - margin, values.max() + margin), weights=masses)
    centres = (edges[1:] + edges[:-1]) / 2
    width = edges[1] - edges[0]
    density = scipy.ndimage.gaussian_filter1d(heights, 4, truncate=8) / width
    lowest = max(masses.min(), 0.1 / problem.dim) / (100 * width)
    area = ax.fill_between(centres, np.maximum(density, lowest), lowest, color="0.35", linewidth=0)
    remember(area, "density", x=centres, y=density)
    ax.set(yscale="log", ylim=(lowest, None), xlabel="eigenvalue", ylabel="density")
    return ax
