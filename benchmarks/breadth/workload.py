"""What a workload is."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

import sde_sim as ss

QUIET = {"progress": False, "rng": 0}
Answer = np.ndarray | float  # the end states, as (paths, d), or one number
Peer = Callable[[], Answer]


@dataclass(frozen=True)
class Contest:
    """One job, as we do it and as the peers do."""

    ours: Callable[..., Any]
    peers: Callable[[], dict[str, Peer]]  # compiles them, so that timing our side alone need not
    answer: Callable[[Any], Answer] = attrgetter("final")  # picks from our result what the peers return
    has_threads: bool = True  # whether `ours` takes `threads`


class Workload:
    """A contest that is set up only when it is chosen."""

    def __init__(self, name: str, title: str, build: Callable[..., Contest], *arguments: Any, **options: Any) -> None:
        self.name = name
        self.title = title
        self.build = partial(build, *arguments, **options)


def simulation(process: ss.Diffusion | ss.OrnsteinUhlenbeck, **options: Any) -> Callable[..., ss.Run]:
    return partial(ss.simulate, process, **QUIET, **options)
