"""Reading back what `Snapshot.save` wrote."""

import json
import os
from pathlib import Path

from sde_sim._support import checks as check
from sde_sim._support.checks import Array
from sde_sim.errors import InputError
from sde_sim.models.forecast.findings import Estimate, Modes, Noise, Update
from sde_sim.models.forecast.picture import Picture
from sde_sim.models.forecast.snapshot import FORMAT, Snapshot
from sde_sim.optimizers.linearisation import Linearisation
from sde_sim.problems.batching import Batching

EXAMPLE = Path(__file__).parent.parent / "data" / "letter_transformer_snapshot.npz"


def load_snapshot(path: str | os.PathLike[str] | None = None) -> Snapshot:
    """Read a saved snapshot, without torch. With no path, that of a small transformer trained on English text.

    >>> load_snapshot().dim
    4459
    """
    with FORMAT.opened(EXAMPLE if path is None else path) as (_, arrays):
        record = json.loads(str(arrays["record"]))
        update = record["update"]
        form = Linearisation(**{name: check.number(name, value, least=0) for name, value in update["form"].items()})
        check.number("The momentum", form.m_keep, below=1)
        picture = Picture(
            update=Update(**update | {"rates": tuple(check.vector("rates", update["rates"]).tolist()), "form": form}),
            batching=Batching(**record["batching"]),
            noise=_noise(**record["noise"]),
            modes=_modes(arrays, record["sizes"], record["exact"]),
        )
        snapshot = Snapshot(
            dim=check.count("dim", record["dim"]),
            _picture=picture,
            _remarks=tuple(record["remarks"]),
            _batch_statistics=check.flag("batch_statistics", record["batch_statistics"]),
        )
        repr(snapshot)  # it reads every number, so whatever else is wrong shows here
        return snapshot


def _noise(
    total: list[float],
    fresh: list[float],
    layers: dict[str, list[float]],
    scale: list[float],
    loss: list[float],
    **others: float,
) -> Noise:
    check.number("total", total[0], above=0)
    return Noise(
        total=_estimate("total", total),
        fresh=_estimate("fresh", fresh),
        layers={name: _estimate(name, share) for name, share in layers.items()},
        scale=Estimate(*map(float, scale)),
        loss=Estimate(*check.vector("loss", loss, 2).tolist()),
        **{name: check.number(name, value, least=0) for name, value in others.items()},
    )


def _estimate(name: str, pair: object) -> Estimate:
    return Estimate(*(check.number(name, value, least=0) for value in check.vector(name, pair, 2)))


def _modes(arrays: dict[str, Array], sizes: list[int], exact: bool) -> Modes:
    nodes, weights = (check.real_array(name, arrays[name]) for name in ("nodes", "weights"))
    if nodes.shape != weights.shape or nodes.ndim != 4 or nodes.shape[:2] != (2, 2) or nodes.shape[2] < 3:
        raise InputError(f"its nodes and weights have the shapes {nodes.shape} and {weights.shape}, so it is damaged.")
    if min(nodes.min(), weights.min()) < 0 or not weights[0, 0, :-1].any():
        raise InputError("its nodes or weights are negative or missing, so it is damaged.")
    whole, part = (check.count("sizes", size) for size in sizes)
    return Modes(nodes=nodes, weights=weights, sizes=(whole, part), exact=check.flag("exact", exact))
