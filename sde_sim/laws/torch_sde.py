"""A linear SDE in the form that torchsde's solvers take."""

import torch


class LinearSDE(torch.nn.Module):
    """dy = (forcing − drift y) dt + diffusion dW for y of shape (paths, d). Vectors are diagonals."""

    sde_type = "ito"
    drift: torch.Tensor
    diffusion: torch.Tensor
    forcing: torch.Tensor

    def __init__(self, drift: torch.Tensor, diffusion: torch.Tensor, forcing: torch.Tensor) -> None:
        super().__init__()
        self.noise_type = "diagonal" if diffusion.ndim == 1 else "additive"
        for name, values in {"drift": drift, "diffusion": diffusion, "forcing": forcing}.items():
            self.register_buffer(name, values)

    def f(self, t: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        if self.drift.ndim == 1:
            return torch.addcmul(self.forcing, y, self.drift, value=-1)
        return torch.addmm(self.forcing, y, self.drift.T, alpha=-1)

    def g(self, t: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return self.diffusion.expand(len(y), *self.diffusion.shape)
