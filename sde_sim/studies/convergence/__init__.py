"""Experiments on the convergence theorems."""
