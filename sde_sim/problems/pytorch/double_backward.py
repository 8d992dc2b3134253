"""Replacements, in elementary operations, for torch's functions whose second derivative is wrong or missing."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from sde_sim.errors import InputError

from .interception import Overrides

_AT_THE_LIMIT = 1 - 1e-5  # a row that max_norm has rescaled is this close to it


def twice_differentiable(*, inspecting: bool) -> Overrides:
    """Return the replacements. Set `inspecting` for a model that is being tried out at perturbed weights."""
    return {
        torch._weight_norm: _weight_norm,
        functional.hardsigmoid: _hardsigmoid,
        functional.embedding: partial(_embedding, inspecting=inspecting),
        functional.embedding_bag: partial(_embedding_bag, inspecting=inspecting),
    }


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    # The fused kernel's backward pass holds the norms constant.
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    result = functional.relu6(input + 3) / 6
    return input.copy_(result) if inplace else result


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    *,
    inspecting: bool,
) -> Tensor:
    if not weight.requires_grad:
        return functional.embedding(input, weight, padding_idx, max_norm, norm_type)
    if scale_grad_by_freq:
        raise InputError(
            "An embedding has scale_grad_by_freq=True, so its gradient is not that of any loss. Switch it off."
        )
    # Training holds the padding row still on purpose, which finite differences must not count as an error.
    rows = functional.embedding(input, weight, None if inspecting else padding_idx)
    if max_norm is not None and not inspecting and rows.numel():
        longest = float(rows.detach().norm(norm_type, dim=-1).max())
        if longest >= _AT_THE_LIMIT * max_norm:
            raise InputError(
                f"An embedding has max_norm={max_norm:g} and a row of norm {longest:.4g}. Training rescales that row "
                "at every step, and a quadratic cannot hold such a constraint. Freeze the embedding, or set "
                "max_norm=None to measure the loss without the constraint."
            )
    return rows


def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    *,
    inspecting: bool,
) -> Tensor:
    with torch.no_grad():  # torch's own checks of the arguments, and the shape of the result
        options = {"include_last_offset": include_last_offset, "padding_idx": padding_idx}
        bags = torch.zeros_like(functional.embedding_bag(input, weight, offsets, mode=mode, **options))  # type: ignore[arg-type]
    # Each index is given the number of its bag, and the rows are then summed into their bags.
    indices = input.flatten()
    positions = torch.arange(len(indices), device=indices.device)
    if offsets is None:
        bag_indices = positions // input.shape[1]
    else:
        bag_indices = torch.bucketize(positions, offsets.long().contiguous(), right=True) - 1
    kept = bag_indices < len(bags)
    if padding_idx is not None:
        kept &= indices != padding_idx % len(weight)
    bag_indices = bag_indices[kept]
    rows = _embedding(indices[kept], weight, None, max_norm, norm_type, scale_grad_by_freq, inspecting=inspecting)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.flatten()[kept, None]
    if mode == "max":
        return bags.scatter_reduce(0, bag_indices[:, None].expand_as(rows), rows, "amax", include_self=False)
    sums = bags.index_add(0, bag_indices, rows)
    return sums if mode == "sum" else sums / torch.bincount(bag_indices, minlength=len(bags)).clamp(min=1)[:, None]
