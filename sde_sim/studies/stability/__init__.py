"""Experiments on algorithmic stability."""
