"""Parameter studies over a grid."""

from .filling import sweep

__all__ = ["sweep"]
