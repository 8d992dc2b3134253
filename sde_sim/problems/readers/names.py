"""The check for missing eigenvalues, under the path by which `loading.py` imports it."""

from .interpretation import require_whole_spectrum

__all__ = ["require_whole_spectrum"]
