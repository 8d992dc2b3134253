"""From a problem and an optimizer to an SDE, a stationary law or a prediction."""
