"""PAC-Bayes bounds for a Gaussian posterior, against a Gaussian prior, by default N(0, prior_variance · I).

`divergence.py` has the KL divergence of a law, `bounds.py` the bounds that follow from it, and `estimation.py` the KL
divergence of a simulation.
"""

from .bounds import Bound, certificate, gap_bound, printed_bound
from .divergence import err_term, kl
from .estimation import KLEstimate, kl_estimate

__all__ = ["Bound", "KLEstimate", "certificate", "err_term", "gap_bound", "kl", "kl_estimate", "printed_bound"]
