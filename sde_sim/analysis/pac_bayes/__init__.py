"""The KL divergence of a law or a run, and the bounds that follow from it."""
