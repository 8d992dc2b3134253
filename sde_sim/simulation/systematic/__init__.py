"""The two errors of a run that more paths do not shrink: the step's bias, and what is left of the start.

They only ever widen an interval; no estimate is corrected.
"""

from .base import NoLaw, SystematicErrors, Transient
from .linear import LinearErrors
from .measured import MeasuredErrors, memories

KINDS: dict[str, type[SystematicErrors]] = {kind.kind: kind for kind in (LinearErrors, MeasuredErrors, NoLaw)}

__all__ = ["KINDS", "LinearErrors", "MeasuredErrors", "NoLaw", "SystematicErrors", "Transient", "memories"]
