"""The engine: stepping ensembles of paths, and reducing them to numbers. It knows nothing of optimizers.

- A **stepper** (`stepper`) takes one step of one path. A solver of an SDE is one (`solvers`), and so is any stepper
  that an event stops (`events`).
- `run_paths` traces the stepper, with the user's functions in it, into one program (`traced_steps`). An **ensemble**
  repeats that on a block of paths: as machine code (`backends/numba/tiles`), or on NumPy's or torch's arrays
  (`array_ensemble`). Linear SDEs have fused kernels of their own in `backends`.
- **Observers** (`observers`, `observations`, `sums`) reduce the paths to numbers as they go, and `driver` calls them.

`simulate` checks its arguments into `RunOptions` and makes a `RunPlan`, which `execution` turns into a `Run`.
"""
