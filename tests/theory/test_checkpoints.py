"""Laws for problems that were measured at a model's weights."""

import warnings

import pytest

import sde_sim as ss

torch = pytest.importorskip("torch")
nn = torch.nn
GENERATOR = torch.Generator().manual_seed(0)
INPUTS = torch.randn(300, 3, generator=GENERATOR)
TARGETS = INPUTS @ torch.tensor([[1.0], [-1], [0.5]]) + 0.3 * torch.randn(300, 1, generator=GENERATOR)
ANSWERS = {
    "predict": ss.predict,
    "sde": lambda *pair: ss.sde(*pair, model="self-consistent"),
    "run": lambda *pair: ss.run_optimizer(*pair, paths=64, steps=3000, rng=0),
    "short run": lambda *pair: ss.run_optimizer(*pair, paths=64, steps=2, burn_in=0, rng=0),
}


def trained(model, kind, steps):
    generator, optimizer = torch.Generator().manual_seed(1), kind(model.parameters(), lr=0.01, weight_decay=0.3)
    for rows in torch.randint(300, (steps, 32), generator=generator):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(INPUTS[rows]), TARGETS[rows]).backward()
        optimizer.step()
    problem = ss.Quadratic.from_torch(model, nn.MSELoss(), (INPUTS, TARGETS), curvature="gauss-newton")
    return problem, ss.Optimizer.from_torch(optimizer, batch_size=32)


def line():
    model = nn.Linear(3, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_half_trained_weights_get_a_warning_and_settled_ones_none(kind, tmp_path):
    early, optimizer = trained(line(), kind, 40)
    early.save(tmp_path / "early.npz")
    loaded, settled = ss.load_quadratic(tmp_path / "early.npz"), trained(line(), kind, 4000)[0]
    for answer in ANSWERS.values():
        with pytest.warns(ss.AssumptionWarning, match="have not settled"):
            assert "have not settled" in repr(answer(loaded, optimizer))
        with warnings.catch_warnings():
            warnings.simplefilter("error", ss.AssumptionWarning)
            answer(settled, optimizer)
    assert ss.pac_bayes.gap_bound(ss.sde(loaded, optimizer).stationary()).samples == 300


def test_a_network_with_a_dead_unit_gets_a_law_and_is_told_what_that_is_worth():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 2), nn.ReLU(), nn.Linear(2, 1))
    model[0].bias.data = torch.tensor([2.0, -9.0])
    problem = trained(model, torch.optim.AdamW, 300)[0]
    with pytest.warns(ss.AssumptionWarning) as said:
        law = ss.predict(problem, ss.AdamW(weight_decay=0.1, batch_size=32))
    assert any("not those of training" in str(warning.message) for warning in said)
    assert (law.variances == 0).nonzero()[0].tolist() == [3, 4, 5, 7, 9]
