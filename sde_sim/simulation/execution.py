"""From a plan and a back end to a result."""

import time

import numpy as np

from sde_sim._support.progress import Progress
from sde_sim.linalg.decomposition import decomposing_on

from .arguments import Options
from .backends.protocol import Backend, Block, Ensemble
from .driver import Driver, Schedule
from .plan import Plan
from .run import Run


def execute(plan: Plan, engine: Backend, options: Options, method: str) -> Run:
    size, dense, record_every = len(plan.process.drift), not plan.process.is_diagonal, options.record_every
    schedule = Schedule(
        size=size,
        dense=dense,
        paths=plan.paths,
        burn_in=plan.burn_in,
        steps=plan.steps,
        record_every=record_every,
        keep_final=options.keep_final,
    )
    driver = Driver(schedule, engine.capacity(size, dense))
    with decomposing_on(engine.device):
        shared_step = plan.step() if dense else None

    def launch(block: Block) -> Ensemble:
        points = np.broadcast_to(plan.start, (plan.paths, size))[block.paths, block.coordinates]
        return engine.launch(shared_step or plan.step(block.coordinates), points, block, options.key)

    with Progress(options.progress) as display, engine.session(dense, display.announce):
        display.restart()
        outcome = driver.run(launch, display)
    final = outcome.final
    if plan.basis is not None and final is not None:
        final = final @ plan.basis.T
    return Run(
        estimate=plan.estimate(outcome.moments),
        final=final,
        times=(plan.burn_in + np.arange(0, plan.steps + 1, record_every)) * plan.dt() if record_every else None,
        trajectories=outcome.trajectories,
        paths=plan.paths,
        steps=plan.steps,
        burn_in=plan.burn_in,
        method=method,
        shortcut=plan.shortcut,
        jump=2**plan.squarings,
        backend=engine.name,
        device=engine.device,
        dtype=engine.dtype,
        seed=options.seed,
        optimizer=plan.optimizer,
        seconds=time.perf_counter() - options.began,
        _moments=outcome.moments,
        _plan=plan,
    )
