"""`from_torch` on ResNet-18 against its bare Hessian-vector products, and the cost of reading long spectra."""

import argparse
import json
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from growth import host_peak
from timing import hardware, report_targets, seconds

import sde_sim as ss

STEPS, BATCHES, BATCH = 8, 2, 8


def resnet18():
    """For 32 × 32 images: 11.2 million parameters, with batch norm."""
    from torch import nn

    def unit(wide: int, out: int, size: int = 3, stride: int = 1) -> nn.Module:
        return nn.Sequential(nn.Conv2d(wide, out, size, stride, size // 2, bias=False), nn.BatchNorm2d(out))

    class Residual(nn.Module):
        def __init__(self, wide: int, out: int) -> None:
            super().__init__()
            self.body = nn.Sequential(unit(wide, out, stride=out // wide), nn.ReLU(), unit(out, out))
            self.skip = nn.Identity() if wide == out else unit(wide, out, 1, 2)

        def forward(self, x):
            return (self.body(x) + self.skip(x)).relu()

    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)]
    return nn.Sequential(unit(3, 64), nn.ReLU(), *map(Residual, widths, widths[1:]), *head)


def network(device: str) -> tuple[str, float]:
    import torch

    warnings.simplefilter("ignore", ss.CurvatureWarning)
    torch.backends.cudnn.allow_tf32 = False  # as from_torch has it
    model, loss = resnet18().to(device).eval(), torch.nn.CrossEntropyLoss()
    data = [(torch.randn(BATCH, 3, 32, 32).to(device), torch.randint(10, (BATCH,)).to(device)) for _ in range(BATCHES)]
    weights = list(model.parameters())

    def ours(steps: int = STEPS) -> ss.Quadratic:
        return ss.Quadratic.from_torch(model, loss, data, probes=1, steps=steps, progress=False, rng=0)

    def bare() -> float:
        for inputs, targets in STEPS * data:
            gradients = torch.autograd.grad(loss(model(inputs), targets), weights, create_graph=True)
            product = torch.autograd.grad(gradients, weights, [part.detach() for part in weights])
        return product[0].sum().item()

    dim = ours(2).dim
    own, theirs = seconds(ours), seconds(bare)
    on_device = f", {torch.cuda.max_memory_allocated() / 1e6:.0f} MB on the device" if device != "cpu" else ""
    words = f"d = {dim:,}, {STEPS} steps on {BATCHES} batches of {BATCH}: {own:.2f} s, bare products {theirs:.2f} s"
    return f"{words}; peak {host_peak():.0f} MB{on_device}", theirs / own


def write(path: Path, size: int) -> None:
    values = np.random.default_rng(0).random(size)
    if path.suffix == ".npy":
        np.save(path, values)
    else:
        path.write_text(json.dumps(values.tolist()) if path.suffix == ".json" else "\n".join(map(str, values.tolist())))


def read(path: Path) -> str:
    before, began = host_peak(), time.perf_counter()
    size = ss.load_quadratic(path).dim
    return f"{path.suffix:<6}{size:>12,}{time.perf_counter() - began:>8.2f} s{host_peak() - before:>7.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    print(hardware(device, "numpy", "torch"))
    with (
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
        tempfile.TemporaryDirectory() as folder,
    ):
        for suffix in (".npy", ".csv", ".json") * (device == "cpu"):
            for size in (10**5, 10**6):
                pool.submit(write, path := Path(folder, f"spectrum{suffix}"), size).result()
                print(pool.submit(read, path).result(), flush=True)
        words, ratio = pool.submit(network, device).result()
    print(words)
    report_targets([("bare products / from_torch", ratio, 1 / 1.5)])


if __name__ == "__main__":
    main()
