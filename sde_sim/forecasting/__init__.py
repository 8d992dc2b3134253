"""What gradient noise will do to a real training run's loss, from one checkpoint."""

from . import compare, sweep  # noqa: F401  (They register with `sde_sim.compare` and `sde_sim.sweep`.)
