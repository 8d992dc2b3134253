"""`sde-sim stability`: the paper's experiment on how far two runs drift apart when one example is replaced."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any

from typer import Option

from sde_sim._support import checks as check
from sde_sim.optimizers import Adagrad, AdamL2, AdamW
from sde_sim.report.page import json_fields, plain_document

from .options import with_groups
from .output import Output

# The paper's settings for each task.
_PRESETS = {
    "reg": {"steps": 10_000, "lr": 1e-3, "weight_decay": 1.0, "batch_size": 5},
    "cls": {"steps": 5_000, "lr": 1e-4, "weight_decay": 5.0, "batch_size": 3},
}


@dataclass
class Experiment:
    """The options of `stability`. One that is None takes the paper's value for the task."""

    task: Annotated[str, Option(metavar="reg|cls", help="The paper's regression or classification network.")] = "reg"
    trials: Annotated[int, Option(help="Each has new data and weights.")] = 20
    steps: Annotated[int | None, Option(help="By default 10,000 for reg and 5,000 for cls.")] = None
    lr: Annotated[float | None, Option(help="Adam's and AdamW's. By default the paper's.")] = None
    adagrad_lr: Annotated[float, Option(help="Adagrad's.")] = 1e-3
    beta2: Annotated[float, Option(help="PyTorch's betas[1]. As in the paper, betas[0] is 0.")] = 0.999
    weight_decay: Annotated[float | None, Option(help="AdamW's. By default the paper's.")] = None
    batch_size: Annotated[int | None, Option(help="By default the paper's.")] = None
    hidden: Annotated[int | None, Option(help="Hidden units. By default the paper's.")] = None


@with_groups
def stability(experiment: Experiment, output: Output) -> None:
    """Train twins on data sets that differ in one example."""
    from sde_sim.stability.experiment import twin_runs
    from sde_sim.stability.page import final_values, stability_page
    from sde_sim.stability.tasks import paper_task

    preset = _PRESETS[check.choice("--task", experiment.task.lower(), _PRESETS)]
    given = {name: preset.get(name) if value is None else value for name, value in asdict(experiment).items()}
    settings: dict[str, Any] = given | {"seed": output.chosen_seed()}
    adam = {"lr": settings["lr"], "betas": (0.0, experiment.beta2), "batch_size": settings["batch_size"]}
    optimizers = {
        "Adagrad": Adagrad(lr=experiment.adagrad_lr, batch_size=settings["batch_size"]),
        "Adam": AdamL2(**adam),
        "AdamW": AdamW(weight_decay=settings["weight_decay"], **adam),
    }
    task = paper_task(experiment.task, hidden=experiment.hidden)
    trials = check.count("--trials", experiment.trials, least=2)
    output.prepare("stability")
    results = {
        label: twin_runs(task, optimizer, steps=settings["steps"], trials=trials, rng=settings["seed"])
        for label, optimizer in optimizers.items()
    }
    records = [
        {
            "optimizer": runs.optimizer.name,
            **final_values(runs),
            "estimates": runs.estimates and json_fields(runs.estimates),
        }
        for runs in results.values()
    ]
    document = plain_document("stability", settings, records)
    output.deliver("stability", stability_page(task.name, results), document, settings)
