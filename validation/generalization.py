"""The method of the paper's Table 1, on scikit-learn's 8 × 8 digits. This is not ImageNet.

Three small networks are trained with AdamW and with Adam+L2, each with the weight decay that does best on a
validation set. The paper claims that AdamW has the smaller err term and the higher test accuracy. Either may
fail here; the script fails only if a network does not learn. It needs torch and scikit-learn.
"""

import warnings

import numpy as np
import torch
from common import OPTIMIZERS, claim, finish, parser, print_table
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn

import sde_sim as ss

LR, BATCH, FLOOR, TRAINING = 3e-3, 64, 1e-8, 1000
TORCH = {ss.AdamW: torch.optim.AdamW, ss.AdamL2: torch.optim.Adam}
DECAYS = {ss.AdamW: (0.0, 0.01, 0.03, 0.1, 0.3, 1.0), ss.AdamL2: (0.0, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2)}


class RowTransformer(nn.Module):
    """Each row of the image is a token."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.places = nn.Linear(8, 12), nn.Parameter(0.1 * torch.randn(8, 12))
        self.layer = nn.TransformerEncoderLayer(12, 2, 16, dropout=0.0, activation="gelu", batch_first=True)
        self.head = nn.Linear(12, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.layer(self.embed(images.view(-1, 8, 8)) + self.places).mean(1))


def small_cnn() -> nn.Module:
    features = [nn.Conv2d(1, 6, 3), nn.GELU(), nn.Conv2d(6, 10, 3, stride=2, padding=1), nn.GELU()]
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *features, nn.Flatten(), nn.Linear(90, 10))


NETWORKS = {
    "MLP": lambda: nn.Sequential(nn.Linear(64, 16), nn.Tanh(), nn.Linear(16, 10)),
    "narrow MLP": lambda: nn.Sequential(nn.Linear(64, 6), nn.Tanh(), nn.Linear(6, 10)),
    "CNN": small_cnn,
    "transformer": RowTransformer,
}


def splits() -> list[tuple[torch.Tensor, torch.Tensor]]:
    images, labels = load_digits(return_X_y=True)
    parts = np.split(np.random.default_rng(0).permutation(len(labels)), [TRAINING, TRAINING + 397])
    return [(torch.tensor(images[part] / 16, dtype=torch.float32), torch.tensor(labels[part])) for part in parts]


def trained(name: str, kind: type, decay: float, seed: int, data: tuple, epochs: int) -> nn.Module:
    torch.manual_seed(seed)
    model = NETWORKS[name]()
    optimizer = TORCH[kind](model.parameters(), lr=LR, weight_decay=decay, fused=True)
    for _ in range(epochs):
        for rows in torch.randperm(TRAINING).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(data[0][rows]), data[1][rows]).backward()
            optimizer.step()
    return model


@torch.no_grad()
def loss_and_accuracy(model: nn.Module, data: tuple) -> tuple[float, float]:
    outputs = model(data[0])
    return nn.functional.cross_entropy(outputs, data[1]).item(), 100 * (
        outputs.argmax(1) == data[1]
    ).float().mean().item()


def measure(name: str, kind: type, seeds: int, epochs: int, quick: bool) -> tuple[float, np.ndarray]:
    """The tuned decay, and for each seed the err term per dimension, the two bounds, the test accuracy and the
    percentage of curvatures below 1."""
    training, validation, test = splits()
    decays = DECAYS[kind][3:4] if quick else DECAYS[kind]
    decay = min(decays, key=lambda d: loss_and_accuracy(trained(name, kind, d, 0, training, epochs), validation)[0])
    rows = []
    for seed in range(1, seeds + 1):
        model = trained(name, kind, decay, seed, training, epochs)
        # As in the paper, the Hessian is that of the test loss.
        problem = ss.Quadratic.from_torch(model, nn.CrossEntropyLoss(), test, floor=FLOOR, progress=False)
        law = ss.lemma4(problem, kind(lr=LR, weight_decay=decay, batch_size=BATCH))
        printed = ss.pac_bayes.printed_bound(law, minimum=problem.center, samples=TRAINING)
        bounds = [ss.pac_bayes.gap_bound(law, samples=TRAINING).value, printed.value]
        rows.append(
            [
                ss.pac_bayes.err_term(law) / problem.dim,
                *bounds,
                loss_and_accuracy(model, test)[1],
                100 * np.mean(problem.curvatures < 1),
            ]
        )
    return decay, np.array(rows)


def main() -> None:
    options = parser(__doc__).parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", ss.CurvatureWarning)
    names, seeds, epochs = (["narrow MLP"], 2, 25) if options.quick else (["MLP", "CNN", "transformer"], 5, 200)
    figure = Figure(figsize=(2 + 2.6 * len(names), 3.2), layout="constrained")
    rows, claims, failures = [], [], []
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        found = {kind: measure(name, kind, seeds, epochs, options.quick) for kind in OPTIMIZERS}
        for (kind, (decay, table)), marker in zip(found.items(), "os", strict=True):
            rows.append([name, kind.label, decay, *(f"{c.mean():.2f} +/- {c.std(ddof=1):.2f}" for c in table.T)])
            axes.plot(table[:, 0], table[:, 3], marker, color=OPTIMIZERS[kind], label=f"{kind.label}, λ = {decay:g}")
            failures += [f"{name} with {kind.label} did not learn"] * bool(table[:, 3].min() < 80)
        gaps = found[ss.AdamL2][1] - found[ss.AdamW][1]
        claims.append([name, claim(gaps[:, 0]), claim(-gaps[:, 3])])
        axes.set(title=name, xlabel="err term per dimension", ylabel="test accuracy, %")
        axes.margins(0.15, 0.45)
        axes.legend(frameon=False, fontsize=8, loc="lower left")
    print(f"Digits, not ImageNet: {TRAINING} training images; mean and standard deviation over {seeds} seeds.")
    print(f"A bound of 1 or more is vacuous. Curvatures are floored at {FLOOR:g}.\n")
    print_table(
        [
            "network",
            "optimizer",
            "decay",
            "err / d",
            "gap bound",
            "printed bound",
            "test accuracy, %",
            "curvatures below 1, %",
        ],
        rows,
    )
    print()
    print_table(["network", "AdamW's err term is smaller (95%)", "AdamW is more accurate (95%)"], claims)
    finish(figure, options.out / "generalization.png", failures)


if __name__ == "__main__":
    main()
