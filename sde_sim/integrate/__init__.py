"""Stepping ensembles of paths, and reducing them to numbers.

Five pieces make up a run:

- An **SDE** (`sde`) is a drift and a diffusion, both functions of (t, x).
- A **stepper** takes one step of all the paths. It is a solver of an SDE (`solvers`) or an optimizer on a problem
  (`optimizer_stepper`).
- An **ensemble** holds a block of paths with their clock and their noise, on one kind of machine: NumPy (`ensemble`),
  Numba or torch (`backends`).
- An **observer** (`observers`) reduces the paths to numbers as they go.
- An **event** (`events`) says when a path stops.

`simulate` and `run_optimizer` check their arguments into `RunOptions`, make a `RunPlan` of them, and `execute` it.
Linear SDEs, and optimizers on quadratics, take a fast path: their kernels fuse the step, the noise and the sums.
Users' functions are traced, so that a whole step becomes one program (`traced_steps`), and every run holds that
against plain Python (`verification`).
"""
