"""What gradient noise will do to a real training run's loss, from one checkpoint."""
