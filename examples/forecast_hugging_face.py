"""Fine-tune the last block of a Hugging Face language model with Trainer, and forecast the loss of a cooldown.

It needs `pip install transformers accelerate`, and downloads the model. Without a GPU it takes some minutes.
"""

import argparse
from pydoc_data.topics import topics

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import sde_sim as ss

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="distilbert/distilgpt2", help="a GPT-2, by its name or its folder")
parser.add_argument("--steps", type=int, default=400)
arguments = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(arguments.model).requires_grad_(False)
model.transformer.h[-1].requires_grad_(True)

text = " ".join(" ".join(topics.values()).split())  # Python's own help pages
tokens = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False)["input_ids"]
rows = [tokens[start : start + 32] for start in range(0, len(tokens) - 32, 32)]

settings = TrainingArguments(
    "fine-tuning",
    max_steps=arguments.steps,
    per_device_train_batch_size=4,
    learning_rate=3e-4,
    lr_scheduler_type="constant",
    logging_steps=10,
    save_strategy="no",
    dataloader_pin_memory=False,
    report_to=[],
)
examples = [{"input_ids": row, "labels": row} for row in rows]
Trainer(model, settings, train_dataset=examples, callbacks=[ss.Recorder.callback("fine-tuning.npz")]).train()

fitted = ss.fit_loss("fine-tuning.npz")
print(fitted, fitted.forecast(steps=arguments.steps), fitted.best_schedule(steps=arguments.steps), sep="\n")
