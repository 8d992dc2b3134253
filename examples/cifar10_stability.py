"""The stability paper's Figure 5: twins of VGG11 on CIFAR-10, for several beta2. It needs torch.

    python examples/cifar10_stability.py cifar-10-batches-bin --device cuda

The folder holds the binary version of CIFAR-10 (Krizhevsky, 2009). The full run has not been made: this script has
been tested only on a small file in that format. The paper states neither the learning rate nor its beta2 values.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

import sde_sim as ss

RECORD = 1 + 3 * 32 * 32  # bytes: a label, then the red, green and blue planes
BATCH = 32


def read(folder: Path, pattern: str) -> tuple[torch.Tensor, torch.Tensor]:
    if not (files := sorted(folder.glob(pattern))):
        raise SystemExit(f"{folder} has no {pattern}. It should hold the binary version of CIFAR-10.")
    parts = [np.fromfile(file, np.uint8) for file in files]
    for file, part in zip(files, parts, strict=True):
        if part.size == 0 or part.size % RECORD or part[::RECORD].max() > 9:
            raise SystemExit(f"{file} is cut short, or is not records of {RECORD} bytes with a label from 0 to 9.")
    records = torch.from_numpy(np.concatenate(parts)).view(-1, RECORD)
    return records[:, 1:].view(-1, 3, 32, 32) / 255, records[:, 0].long()


def vgg11() -> nn.Module:
    layers, width = [], 3
    for stage in ([64], [128], [256, 256], [512, 512], [512, 512]):
        for channels in stage:
            layers += [nn.Conv2d(width, channels, 3, padding=1), nn.ReLU()]
            nn.init.kaiming_normal_(layers[-2].weight, mode="fan_out")
            width = channels
        layers.append(nn.MaxPool2d(2))
    nn.init.kaiming_normal_((last := nn.Linear(512, 10)).weight)
    return nn.Sequential(*layers, nn.Flatten(), last)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--beta2", type=float, nargs="+", default=[0.5, 0.9, 0.99, 0.999])
    parser.add_argument("--out", type=Path, default=Path("cifar10_stability.png"))
    options = parser.parse_args()
    train, test = read(options.folder, "data_batch_*.bin"), read(options.folder, "test_batch.bin")
    mean = train[0].mean(dim=(0, 2, 3), keepdim=True)
    train, test = ((images.sub_(mean), labels) for images, labels in (train, test))
    task = ss.stability.torch_task(vgg11, nn.CrossEntropyLoss(), train, test=test, device=options.device)
    epoch = -(-len(train[1]) // BATCH)
    figure = Figure(figsize=(15, 3.2), layout="constrained")
    panels = figure.subplots(1, 5)
    for beta2 in options.beta2:
        optimizer = ss.AdamL2(lr=options.lr, betas=(0, beta2), batch_size=BATCH)
        lengths = {"steps": options.epochs * epoch, "record_every": epoch, "trials": options.trials}
        runs = ss.stability.twin_runs(task, optimizer, estimate=False, rng=0, **lengths)
        print(f"beta2 = {beta2}: {runs}")
        first, *_, last = runs.layer_distances
        for axes, quantity in zip(panels, ("gap", first, last, "train_loss", "test_loss"), strict=True):
            ss.plot.twins(runs, quantity=quantity, label=f"β2 = {beta2}", ax=axes)
        panels[1].set_ylabel("distance, first convolution")
        panels[2].set_ylabel("distance, last layer")
        ss.plot.save(figure, options.out)


if __name__ == "__main__":
    main()
