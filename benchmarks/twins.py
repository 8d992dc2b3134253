"""The 20 REG trials against a PyTorch loop over trials, and their memory at ten times the steps."""

import time
import tracemalloc

import numpy as np
import torch
from timing import hardware, report_targets

import sde_sim as ss

TRIALS, STEPS, BATCH = 20, 10_000, 5
PEER_TRIALS = 1  # it takes them one by one, so its time scales


def ours(steps: int = STEPS, trials: int = TRIALS) -> np.ndarray:
    optimizer = ss.AdamL2(lr=1e-3, betas=(0, 0.999), batch_size=BATCH)
    return ss.stability.twin_runs(
        ss.stability.paper_task("reg"), optimizer, steps=steps, trials=trials, progress=False, rng=0
    ).distance[:, -1]


def torch_trial(seed: int) -> float:
    """It only trains: no curves and no estimates. One fused optimizer and one backward pass serve both twins."""
    torch.manual_seed(seed)
    points = 2 * torch.rand(31, 2) - 1
    targets = points.square().sum(1, keepdim=True) + 0.5 * torch.randn(31, 1)
    twins = [torch.nn.Sequential(torch.nn.Linear(2, 128), torch.nn.ReLU(), torch.nn.Linear(128, 1)) for _ in range(2)]
    twins[1].load_state_dict(twins[0].state_dict())
    optimizer = torch.optim.Adam([p for twin in twins for p in twin.parameters()], 1e-3, (0.0, 0.999), fused=True)
    draws = torch.randint(30, (STEPS, BATCH))
    for batches in zip(draws, torch.where(draws == 0, 30, draws), strict=True):
        optimizer.zero_grad()
        sum(
            torch.nn.functional.mse_loss(twin(points[rows]), targets[rows])
            for twin, rows in zip(twins, batches, strict=True)
        ).backward()
        optimizer.step()
    return torch.dist(*(torch.nn.utils.parameters_to_vector(twin.parameters()) for twin in twins)).item()


def peak_megabytes(steps: int) -> float:
    tracemalloc.start()
    ours(steps, trials=2)
    peak = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    return peak


def main() -> None:
    print(hardware("cpu", "numba", "torch"))
    ours(10)
    times = []
    for name, contender in (
        ("twin_runs", ours),
        ("PyTorch loop", lambda: np.array([*map(torch_trial, range(PEER_TRIALS))])),
    ):
        began, distances = time.perf_counter(), contender()
        times.append((time.perf_counter() - began) * TRIALS / len(distances))
        print(f"{name}: {times[-1]:.2f} s for {TRIALS} trials; median final distance {np.median(distances):.2f}")
    print(
        "Peak memory: " + ", ".join(f"{peak_megabytes(steps):.1f} MB at {steps:,} steps" for steps in (20_000, 200_000))
    )
    report_targets([("20 REG trials: PyTorch loop / twin_runs", times[1] / times[0], 10)])


if __name__ == "__main__":
    main()
