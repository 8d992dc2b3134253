"""A sweep's results as CSV, netCDF or LaTeX."""

from .sweeps.tables import to_csv, to_latex, to_netcdf

__all__ = ["to_csv", "to_latex", "to_netcdf"]
