"""Runs of an optimizer on a problem: their steps, their kernels, and the choice of their lengths."""
