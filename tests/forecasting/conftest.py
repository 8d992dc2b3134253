from dataclasses import dataclass

import numpy as np
import pytest

import sde_sim as ss

torch = pytest.importorskip("torch")
nn = torch.nn


def half_squares(outputs, targets):
    return nn.functional.mse_loss(outputs[:, 0], targets) / 2


@dataclass
class Regression:
    """Least squares with correlated columns, at its minimum."""

    X: np.ndarray
    y: np.ndarray
    loss = staticmethod(half_squares)

    def __post_init__(self):
        self.minimum = np.linalg.lstsq(self.X, self.y, rcond=None)[0]
        self.hessian = self.X.T @ self.X / len(self.X)
        self.covariance = np.cov((self.X @ self.minimum - self.y)[:, None] * self.X, rowvar=False, bias=True)
        self.data = torch.tensor(self.X), torch.tensor(self.y)

    def model(self):
        model = nn.Linear(self.X.shape[1], 1, bias=False).double()
        model.weight.data = torch.tensor(self.minimum[None].copy())
        return model

    def settled(self, model, kind, batch_size, **settings):
        """An optimizer whose v is the noise's variance."""
        optimizer = kind(model.parameters(), **settings)
        v = torch.tensor(np.diag(self.covariance)[None] / batch_size)
        step = torch.tensor(1e9)
        optimizer.state[model.weight] = {
            torch.optim.SGD: {"momentum_buffer": 0 * v},
            torch.optim.RMSprop: {"step": step, "square_avg": v},
        }.get(kind, {"step": step, "exp_avg": 0 * v, "exp_avg_sq": v})
        return optimizer


@pytest.fixture(scope="session")
def regression():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 6)) @ (rng.normal(size=(6, 6)) * np.geomspace(0.1, 0.6, 6))
    return Regression(X, X @ rng.normal(size=6) * 0.01 + rng.normal(size=200))


@pytest.fixture(scope="session")
def classes():
    """Three classes that overlap, so that no network fits them."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(240) % 3
    return torch.eye(3, 4)[labels] + torch.randn(240, 4, generator=generator), labels


@pytest.fixture(scope="session")
def train():
    def run(model, loss_fn, data, optimizer, steps, batch_size=16):
        for rows in torch.randint(len(data[1]), (steps, batch_size), generator=torch.Generator().manual_seed(0)):
            optimizer.zero_grad()
            loss_fn(model(data[0][rows]), data[1][rows]).backward()
            optimizer.step()

    return run


@pytest.fixture
def classifier(classes, train):
    """From layers to put in the middle, the four arguments that describe a run."""

    def make(*middle, steps=120, optimizer=lambda model: torch.optim.AdamW(model.parameters(), 0.02, (0.9, 0.95))):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 5), *middle, nn.Tanh(), nn.Linear(5, 3))
        trained = optimizer(model)
        train(model, nn.CrossEntropyLoss(), classes, trained, steps)
        return model, nn.CrossEntropyLoss(), classes, trained

    return make


@pytest.fixture(scope="session")
def snap():
    """A snapshot that takes little time."""

    def take(*run, **options):
        cheap = {"noise_batches": 24, "curvature_batches": 4, "probes": 2, "lanczos_steps": 4, "rng": 0}
        drawn = {} if isinstance(run[2], torch.utils.data.DataLoader) else {"batch_size": 16, "sampling": "replacement"}
        return ss.Snapshot.from_torch(*run, **cheap | drawn | options)

    return take


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "forecasting":  # these tests read the notes themselves
            item.add_marker(pytest.mark.filterwarnings("ignore::sde_sim.AssumptionWarning"))
