"""From your own PyTorch model to a true PAC-Bayes certificate. It needs torch and scikit-learn.

The certificate bounds the test error of a classifier whose weights are drawn from a Gaussian about the trained
ones. Three things make it valid: the prior does not see the training data, the choice of its variance is paid for
by a union bound, and the Gaussian's training error is a Monte Carlo estimate with a confidence term of its own.
"""

import copy

import torch
from sklearn.datasets import load_digits
from torch import nn

import sde_sim as ss

FAILURE, MONTE_CARLO_FAILURE, DRAWS = 0.04, 0.01, 5000  # together, 95% confidence

# Your data and model go here.
torch.manual_seed(0)
images, labels = load_digits(return_X_y=True)
order = torch.randperm(len(labels))
images, labels = torch.tensor(images / 16, dtype=torch.float32)[order], torch.tensor(labels)[order]
training, test = (images[:1500], labels[:1500]), (images[1500:], labels[1500:])
model = nn.Linear(64, 10)

prior_mean = nn.utils.parameters_to_vector(model.parameters()).detach().clone()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.3)
for _ in range(40):
    for rows in torch.randperm(len(training[0])).split(64):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(training[0][rows]), training[1][rows]).backward()
        optimizer.step()

problem = ss.Quadratic.from_torch(model, nn.CrossEntropyLoss(), training, curvature="gauss-newton")
shape = ss.lemma4(problem, ss.AdamW.from_torch(optimizer, batch_size=64))


@torch.no_grad()
def error_rate(law: ss.Gaussian, data: tuple, draws: int, seed: int) -> float:
    drawn, errors = copy.deepcopy(model).eval(), 0.0
    for weights in torch.tensor(law.sample(draws, rng=seed), dtype=torch.float32):
        nn.utils.vector_to_parameters(weights, drawn.parameters())
        errors += (drawn(data[0]).argmax(1) != data[1]).float().mean().item()
    return errors / draws


def certify(law: ss.Gaussian, draws: int, seed: int) -> tuple[float, float, ss.pac_bayes.Bound]:
    settings = {"samples": len(training[0]), "failure_probability": FAILURE}
    prior = ss.pac_bayes.gap_bound(law, prior_variance="best", prior_mean=prior_mean, **settings)
    estimate = error_rate(law, training, draws, seed)
    # With a KL of zero, the same inversion bounds the mean of independent draws in [0, 1].
    risk = ss.pac_bayes.certificate(
        empirical_risk=estimate, kl=0, samples=draws, failure_probability=MONTE_CARLO_FAILURE
    )
    bound = ss.pac_bayes.certificate(empirical_risk=risk.value, kl=prior.kl + prior.union_penalty, **settings)
    return bound.value, estimate, prior


# The posterior may depend on the data at no cost, so Lemma 4's covariance is widened as far as helps.
laws = {scale: ss.Gaussian(shape.mean, scale * shape.covariance) for scale in (1, 30, 100, 300, 1000)}
scale = min(laws, key=lambda scale: certify(laws[scale], 200, seed=0)[0])
bound, estimate, prior = certify(laws[scale], DRAWS, seed=1)  # fresh draws, as the choice has seen the others

print(f"Posterior: Lemma 4's covariance times {scale}. KL {prior.kl:.0f}, prior variance {prior.prior_variance:.3g}.")
print(f"Its training error is {estimate:.1%}. With 95% confidence its true error is at most {bound:.1%}.")
print(f"On held-out images it is {error_rate(laws[scale], test, 500, seed=2):.1%}.")
