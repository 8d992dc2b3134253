"""Gaussian laws, linear SDEs and their transitions."""
