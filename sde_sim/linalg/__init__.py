"""Linear operators, their decompositions, and Lanczos quadrature."""
