"""The epochs that an optimizer makes of a problem's examples."""

from sde_sim.errors import InputError
from sde_sim.optimizers import Optimizer
from sde_sim.optimizers.batches import Epoch
from sde_sim.problems import Quadratic


def epoch_of(problem: Quadratic, optimizer: Optimizer) -> Epoch | None:
    """None for batches that are drawn with replacement."""
    if not optimizer._shuffles:
        return None
    if problem._examples is None:
        raise InputError(
            'sampling="shuffle" needs examples to shuffle, and this problem has only the covariance of their noise. '
            "Build it with Quadratic.from_least_squares(X, y), whose save() keeps them for the commands, and leave "
            'out noise="hessian". Or use sampling="replacement".'
        )
    return Epoch(len(problem._examples.targets), optimizer.batch_size)
