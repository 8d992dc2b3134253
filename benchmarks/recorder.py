"""What a Recorder adds to a step of distilgpt2, in time and memory, and how long a fit to a million steps takes."""

import gc
import statistics
import time

import numpy as np
import torch
from timing import hardware, report_targets, seconds
from transformers import AutoModelForCausalLM

import sde_sim as ss

BATCH = (4, 64)
ROUNDS = 15


def tensor_megabytes() -> float:
    """Return the size of all the tensors' storage in this process."""
    storages = (each.untyped_storage() for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()) / 1e6


def hook_seconds(weights: list[torch.Tensor], optimizer: torch.optim.Optimizer, recorder: ss.Recorder) -> float:
    """Time every hook that a step calls. A whole step's time varies by more than they take."""
    began = time.perf_counter()
    for tensor in weights:
        for hook in tensor._post_accumulate_grad_hooks.values():
            hook(tensor)
    for hook in (*optimizer._optimizer_step_pre_hooks.values(), *optimizer._optimizer_step_post_hooks.values()):
        hook(optimizer, (), {})
    recorder.log(1.0)
    return time.perf_counter() - began


def main() -> None:
    print(hardware("cpu", "torch", "transformers"))
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    tokens = torch.randint(50_000, BATCH)

    def step() -> None:
        optimizer.zero_grad()
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()

    step()
    before = tensor_megabytes()
    recorder = ss.Recorder(optimizer)
    megabytes = tensor_megabytes() - before
    recorder.close()
    laps = []
    for _ in range(ROUNDS):
        plain = seconds(step)
        recorder = ss.Recorder(optimizer)
        recorded = seconds(step)
        laps.append((plain, recorded, hook_seconds(list(model.parameters()), optimizer, recorder)))
        recorder.close()
    plain, recorded, hooks = map(statistics.median, zip(*laps, strict=True))
    print(f"A step of {BATCH[0]} x {BATCH[1]} tokens: {1e3 * plain:.0f} ms, and {1e3 * recorded:.0f} ms when recorded")
    print(f"The hooks alone: {1e3 * hooks:.1f} ms, or {hooks / plain:.2%} of a step; {megabytes:.1f} MB")

    steps = np.arange(1, 10**6 + 1)
    rates = 1e-3 * np.minimum(5 * (1 - steps / 1e6), 1)
    losses = 2 + 2 / np.sqrt(np.cumsum(rates)) + 50 * rates + np.random.default_rng(0).normal(0, 0.1, steps.size)
    fit = seconds(lambda: ss.fit_loss(ss.TrainingLog(steps=steps, loss=losses, lr=rates)))
    print(f"A fit to a log of a million steps: {fit:.1f} s")
    report_targets(
        [("2% of a step / the hooks", 0.02 * plain / hooks, 1), ("20 MB / the recorder's", 20 / megabytes, 1)]
    )


if __name__ == "__main__":
    main()
