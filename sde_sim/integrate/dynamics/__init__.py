"""What the driver can step: a linear SDE, the nonlinear one, an optimizer, or twins."""
