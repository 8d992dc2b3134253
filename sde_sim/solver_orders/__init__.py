"""The strong and weak orders of a solver, measured on shared Brownian paths."""
