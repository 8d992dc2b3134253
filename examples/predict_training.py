"""Where a torch.optim optimizer settles on least squares, predicted and then measured. It needs torch."""

import numpy as np
import torch

import sde_sim as ss

rng = np.random.default_rng(0)
features = rng.normal(size=(500, 3)) * [0.5, 1, 2]
problem = ss.Quadratic.from_least_squares(features, features @ [1, -1, 0.5] + rng.normal(size=500))

theirs = torch.optim.AdamW(torch.nn.Linear(3, 1).parameters(), lr=0.01, weight_decay=0.1)
optimizer = ss.Optimizer.from_torch(theirs, batch_size=32)

law = ss.predict(problem, optimizer)
print(law)
print("Lemma 4's variances over these:", (ss.lemma4(problem, optimizer).variances / law.variances).round(2))
print(ss.compare(ss.run_optimizer(problem, optimizer, rng=0), law))
