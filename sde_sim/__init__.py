"""Where AdamW and Adam+ℓ2 settle near a minimum, and what that means for generalization.

The public interface is the names below. The subpackages are private.
"""

from . import pac_bayes
from ._version import __version__
from .analysis.comparison import Comparison, compare
from .errors import CurvatureWarning, InputError, TooFewSamplesError
from .gaussian import Gaussian
from .models import lemma4, sde
from .optimizers import SGD, AdamL2, AdamW
from .problems import Quadratic, example_quadratic, load_quadratic
from .process import OrnsteinUhlenbeck
from .simulation import Run, simulate

__all__ = [
    "SGD",
    "AdamL2",
    "AdamW",
    "Comparison",
    "CurvatureWarning",
    "Gaussian",
    "InputError",
    "OrnsteinUhlenbeck",
    "Quadratic",
    "Run",
    "TooFewSamplesError",
    "__version__",
    "compare",
    "example_quadratic",
    "lemma4",
    "load_quadratic",
    "pac_bayes",
    "sde",
    "simulate",
]
