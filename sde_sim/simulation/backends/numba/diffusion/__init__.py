"""A user's own SDE in a fused kernel."""
