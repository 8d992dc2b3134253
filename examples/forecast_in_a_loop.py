"""A plain training loop, and the lines that ask where it will end. It needs torch and scikit-learn."""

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

recorder = ss.Recorder(optimizer)

for _ in range(30):
    for inputs, targets in loader:
        optimizer.zero_grad()
        loss = loss_fn(model(inputs), targets)
        loss.backward()
        optimizer.step()
        recorder.log(loss)

recorder.save("run.npz")
law = ss.fit_loss(recorder)
print(law, law.forecast(steps=1000), law.best_schedule(steps=1000), sep="\n")
