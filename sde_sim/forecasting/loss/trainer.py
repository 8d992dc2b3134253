"""The callback with which Hugging Face's Trainer records its run."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback, TrainerState, TrainingArguments

_STATE_FILE = "sde_sim_recorder.pt"


class RecorderCallback(TrainerCallback):
    def __init__(self, path: str | os.PathLike[str], make_recorder: Callable[[Any], Any]) -> None:
        self._path = path
        self._make_recorder = make_recorder
        self.recorder: Any = None

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **others: Any) -> None:
        self.recorder = self._make_recorder(others["optimizer"])
        if state.global_step and (file := _state_file(args, state)).exists():
            self.recorder.load_state_dict(torch.load(file, weights_only=True))

    def on_log(self, *_: object, logs: Mapping[str, float], **__: object) -> None:  # type: ignore[override]
        if self.recorder is not None:
            self.recorder.log(logs.get("loss"), validation_loss=logs.get("eval_loss"))

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if state.is_world_process_zero:
            torch.save(self.recorder.state_dict(), _state_file(args, state))
            self.recorder.save(self._path)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        self.recorder.close()
        if state.is_world_process_zero:
            self.recorder.save(self._path)


def _state_file(args: TrainingArguments, state: TrainerState) -> Path:
    return Path(str(args.output_dir), f"checkpoint-{state.global_step}", _STATE_FILE)
