"""PAC-Bayes numbers for a Gaussian posterior, against the prior N(prior_mean, prior_variance · I)."""

from .analysis.bounds import Bound, certificate, gap_bound, printed_bound
from .analysis.divergence import err_term, kl
from .analysis.kl_estimation import KLEstimate, kl_estimate

__all__ = ["Bound", "KLEstimate", "certificate", "err_term", "gap_bound", "kl", "kl_estimate", "printed_bound"]
