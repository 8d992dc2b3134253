"""A plain training loop, and the five lines that ask what a cooldown would do. It needs torch and scikit-learn."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sde_sim as ss

torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
coarse = nn.functional.avg_pool2d(images.view(-1, 8, 8).float() / 8 - 0.6, 2).flatten(1)
loader = DataLoader(TensorDataset(coarse, labels), batch_size=30, shuffle=True)
model = nn.Sequential(nn.Linear(16, 6), nn.Tanh(), nn.Linear(6, 10))
loss_fn = nn.CrossEntropyLoss()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, weight_decay=0.1)

for epoch in range(1, 41):
    for inputs, targets in loader:
        optimizer.zero_grad()
        loss_fn(model(inputs), targets).backward()
        optimizer.step()

    if epoch % 40 == 0:
        snapshot = ss.Snapshot.from_torch(model, loss_fn, loader, optimizer)
        snapshot.save(f"epoch{epoch}.npz")
        print(snapshot)
        print(ss.forecast(snapshot, steps=1000, lr_factor=lambda step: 1 - step / 1000))
