"""`run_optimizer` against a batched fused torch.optim.AdamW that draws its own noise, and the cost of `predict`."""

import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from growth import host_peak
from timing import Contender, hardware, race, report_targets, seconds
from workloads import Workload

import sde_sim as ss

SIZE, PATHS = 65_536, 4
CURVATURES = np.geomspace(0.01, 1, SIZE)
OPTIMIZER = ss.AdamW(lr=1e-3, weight_decay=0.1, batch_size=64)


def ours(dtype: str, optimizer: ss.Optimizer = OPTIMIZER) -> Contender:
    def run(steps: int) -> np.ndarray:
        problem, settings = ss.Quadratic.from_diagonal(CURVATURES), {"burn_in": 0, "progress": False, "rng": 0}
        return ss.run_optimizer(problem, optimizer, paths=PATHS, steps=steps, dtype=dtype, **settings).final

    return run


def fused_loop(dtype: str) -> Contender:
    import torch

    curvatures = torch.tensor(CURVATURES, dtype=getattr(torch, dtype))
    spreads, generator = (curvatures / OPTIMIZER.batch_size).sqrt(), torch.Generator().manual_seed(0)

    def run(steps: int) -> np.ndarray:
        x = curvatures.new_zeros((PATHS, SIZE))
        x.grad = torch.empty_like(x)
        optimizer = torch.optim.AdamW([x], lr=OPTIMIZER.lr, weight_decay=OPTIMIZER.weight_decay, fused=True)
        for _ in range(steps):
            x.grad.normal_(generator=generator).mul_(spreads).addcmul_(curvatures, x)
            optimizer.step()
        return x.numpy()

    return run


def other_rules() -> dict[str, ss.Optimizer]:
    """The last is the example of a user's own optimizer in CONTRIBUTING.md."""
    guide = (Path(__file__).parent.parent / "CONTRIBUTING.md").read_text("utf-8")
    exec(guide.partition("```python")[2].partition("```")[0], example := {})
    settings = {"weight_decay": 0.1, "batch_size": 64}
    return {
        "AdamW in groups": ss.AdamW(lr_scale=np.resize([1, 0.1], SIZE), **settings),
        "AMSGrad": ss.AdamW(amsgrad=True, **settings),
        "Lion": ss.Lion(**settings),
        "AdaMod": example["AdaMod"](**settings),
    }


def large_prediction() -> str:
    size, began = 10**6, time.perf_counter()
    ss.predict(ss.Quadratic.from_diagonal(np.geomspace(1e-3, 4, size), minimum=np.linspace(-1, 1, size)), OPTIMIZER)
    return f"predict, diagonal d = {size:,}: {time.perf_counter() - began:.1f} s, peak {host_peak():.0f} MB"


def main() -> None:
    print(hardware("cpu", "numpy", "numba", "torch"))
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        print(pool.submit(large_prediction).result())
    targets = []
    for dtype, least in (("float64", 8), ("float32", 4)):
        contenders = {"run_optimizer": ours(dtype), "fused torch loop": fused_loop(dtype)}
        first, second = (np.mean(np.square(contender(50), dtype=float)) for contender in contenders.values())
        if abs(first / second - 1) > 5 * np.sqrt(4 / (SIZE * PATHS)):
            raise SystemExit(f"The two disagree in {dtype}: variances {first:.4g} and {second:.4g}.")
        contenders |= {name: ours(dtype, rule) for name, rule in other_rules().items()}
        times = {who: 1e9 * step / (SIZE * PATHS) for who, (step, _) in race(contenders, 0.3, 3).items()}
        print(f"{dtype}: " + ", ".join(f"{who} {value:.3g} ns" for who, value in times.items()))
        targets.append(
            (f"{dtype}: fused torch loop / run_optimizer", times["fused torch loop"] / times["run_optimizer"], least)
        )
        targets.append((f"{dtype}: AdamW / a user's AdaMod", times["run_optimizer"] / times["AdaMod"], 0.5))
    basis = Workload("", 100, 1).basis
    dense = ss.Quadratic.from_matrix((basis * np.geomspace(0.1, 1, 100)) @ basis.T, minimum=np.linspace(-1, 1, 100))
    ss.predict(ss.example_quadratic(), OPTIMIZER)  # imports
    print(f"predict, dense d = 100: {seconds(lambda: ss.predict(dense, OPTIMIZER)):.2f} s")
    report_targets(targets)


if __name__ == "__main__":
    main()
