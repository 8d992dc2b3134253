"""Where AdamW and Adam+ℓ2 settle near a minimum, and what that means for generalization.

The public interface is the names below. The subpackages are private.
"""

from . import convergence, export, pac_bayes, plot, stability
from ._version import __version__
from .analysis.verdict.comparison import Comparison, compare
from .errors import (
    ConventionWarning,
    CurvatureWarning,
    DivergenceError,
    InputError,
    OutOfRangeError,
    TooFewSamplesError,
)
from .io.loading import example_quadratic, load_quadratic
from .laws.gaussian import Gaussian
from .laws.process import OrnsteinUhlenbeck
from .models import lemma4, predict, sde
from .optimizers import SGD, Adagrad, AdamL2, AdamW, Optimizer, RMSprop
from .problems import Quadratic
from .simulation import Run, load_run, run_optimizer, simulate
from .studies.sweep import sweep
from .studies.weight_decay import best_weight_decay

__all__ = [
    "SGD",
    "Adagrad",
    "AdamL2",
    "AdamW",
    "Comparison",
    "ConventionWarning",
    "CurvatureWarning",
    "DivergenceError",
    "Gaussian",
    "InputError",
    "Optimizer",
    "OrnsteinUhlenbeck",
    "OutOfRangeError",
    "Quadratic",
    "RMSprop",
    "Run",
    "TooFewSamplesError",
    "__version__",
    "best_weight_decay",
    "compare",
    "convergence",
    "example_quadratic",
    "export",
    "lemma4",
    "load_quadratic",
    "load_run",
    "pac_bayes",
    "plot",
    "predict",
    "run_optimizer",
    "sde",
    "simulate",
    "stability",
    "sweep",
]
