"""PAC-Bayes numbers for a Gaussian posterior, against the prior N(prior_mean, prior_variance · I)."""

from .bounds import Bound, certificate, gap_bound, printed_bound
from .divergence import err_term, kl
from .estimation import KLEstimate, kl_estimate

__all__ = ["Bound", "KLEstimate", "certificate", "err_term", "gap_bound", "kl", "kl_estimate", "printed_bound"]
