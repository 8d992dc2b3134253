"""Optimizers: their settings, checked once."""

from .adam import AdamL2, AdamW
from .base import Optimizer, require_optimizer
from .sgd import SGD

OPTIMIZERS: dict[str, type[Optimizer]] = {kind.name: kind for kind in (AdamW, AdamL2, SGD)}

__all__ = ["OPTIMIZERS", "SGD", "AdamL2", "AdamW", "Optimizer", "require_optimizer"]
