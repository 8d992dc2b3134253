"""Optimizers: their settings, checked once, and their coefficients in the one update rule."""

from .adagrad import Adagrad
from .adam import AdamL2, AdamW
from .base import Optimizer, require_optimizer
from .rmsprop import RMSprop
from .sgd import SGD

OPTIMIZERS: dict[str, type[Optimizer]] = {kind.name: kind for kind in (AdamW, AdamL2, SGD, RMSprop, Adagrad)}

__all__ = ["OPTIMIZERS", "SGD", "Adagrad", "AdamL2", "AdamW", "Optimizer", "RMSprop", "require_optimizer"]
