"""Fine-tune a Hugging Face language model's last block, and forecast the rest of its schedule.

It needs torch and transformers, and downloads the model. Without a GPU it is slow.
"""

import argparse
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, default_data_collator, get_wsd_schedule

import sde_sim as ss

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="distilbert/distilgpt2", help="a GPT-2's name, or its folder")
parser.add_argument("--steps", type=int, default=300, help="before the snapshot")
parser.add_argument("--rough", action="store_true", help="a snapshot that costs a hundredth")
arguments = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(arguments.model).requires_grad_(False)
model.transformer.h[-1].requires_grad_(True)
model.to("cuda" if torch.cuda.is_available() else "cpu").train()  # from_pretrained leaves dropout off

text = " ".join(" ".join(topics.values()).split())  # Python's own help pages
tokens = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False)["input_ids"]
rows = [tokens[start : start + 32] for start in range(0, len(tokens) - 32, 32)]
examples = [{"input_ids": row, "labels": row} for row in rows]
loader = DataLoader(examples, batch_size=2, shuffle=True, drop_last=True, collate_fn=default_data_collator)

optimizer = torch.optim.AdamW(model.transformer.h[-1].parameters(), lr=1e-4, betas=(0.9, 0.99))
scheduler = get_wsd_schedule(optimizer, num_warmup_steps=0, num_stable_steps=arguments.steps + 50, num_decay_steps=150)
for _, batch in zip(range(arguments.steps), loader, strict=False):
    optimizer.zero_grad()
    model(**{name: part.to(model.device) for name, part in batch.items()}).loss.backward()
    optimizer.step()
    scheduler.step()

# With no loss_fn, the model's own .loss is taken.
effort = {"noise_batches": 8, "curvature_batches": 2, "probes": 2, "lanczos_steps": 3} if arguments.rough else {}
snapshot = ss.Snapshot.from_torch(model, None, loader, optimizer, **effort)
snapshot.save("fine-tuning.npz")
print(snapshot)
print(ss.forecast(snapshot, steps=200, scheduler=scheduler))
