import warnings

import pytest

import sde_sim as ss

torch = pytest.importorskip("torch")
schedulers = torch.optim.lr_scheduler


@pytest.mark.parametrize("lr", [1e-3, torch.tensor(1e-3)], ids=["float", "tensor"])
@pytest.mark.parametrize(
    ("attach", "present", "words"),
    [
        (lambda each: schedulers.OneCycleLR(each, 1e-3, total_steps=10), 4e-5, "lr=4e-05.*peak is 0.001.*momentum"),
        (lambda each: schedulers.LinearLR(each, 0.1), 1e-4, "lr=0.0001.*base rate is 0.001"),
        (lambda each: schedulers.CosineAnnealingLR(each, 10), 1e-3, "taken as constant"),
    ],
)
def test_a_scheduler_gets_a_warning(attach, present, words, lr):
    theirs = torch.optim.AdamW([torch.zeros(1)], lr=lr.clone() if torch.is_tensor(lr) else lr)
    attach(theirs)
    with pytest.warns(ss.ConventionWarning, match=words):
        assert ss.Optimizer.from_torch(theirs, batch_size=1).lr == pytest.approx(present)


def test_a_warm_up_from_zero_is_refused_for_that_reason():
    theirs = torch.optim.AdamW([torch.zeros(1)], lr=1e-3)
    schedulers.LambdaLR(theirs, lambda step: step / 10)
    with pytest.raises(ss.InputError, match=r"scheduler.*0\.001"):
        ss.Optimizer.from_torch(theirs, batch_size=1)


def test_a_tensor_lr_is_read_as_a_number():
    model = torch.nn.Linear(1, 1)
    groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": torch.tensor([0.125])}]
    theirs = torch.optim.SGD(groups, lr=torch.tensor(0.5))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ours = ss.Optimizer.from_torch(theirs, batch_size=1, model=model)
    assert type(ours.lr) is float and ours == ss.SGD(lr=0.5, lr_scale=[1, 0.25], batch_size=1)
