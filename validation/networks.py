"""Small networks on real data that needs no download, and the last block of a pretrained one."""

from functools import cache
from pydoc_data.topics import topics

import numpy as np
import torch
from sklearn.datasets import load_diabetes, load_digits
from torch import nn
from torch.nn import functional

Data = tuple[torch.Tensor, torch.Tensor]
LETTERS = " abcdefghijklmnopqrstuvwxyz"
PRETRAINED = "distilbert/distilgpt2"


@cache
def digits(components: int | None = None) -> Data:
    """The 1,797 images, or their leading principal components."""
    images, labels = load_digits(return_X_y=True)
    images = (images - images.mean(axis=0)) / 8
    if components:
        images = np.linalg.svd(images, full_matrices=False)[0][:, :components] * np.sqrt(len(images))
        images *= np.sign(images[0])  # an SVD's signs differ between libraries
    return torch.tensor(images, dtype=torch.float32), torch.tensor(labels)


@cache
def diabetes() -> Data:
    features, targets = load_diabetes(return_X_y=True)
    standard = (targets - targets.mean()) / targets.std()
    return torch.tensor(features / features.std(axis=0)).float(), torch.tensor(standard).float()[:, None]


def manual() -> str:
    """Python's own help pages."""
    return " ".join(" ".join(topics[name] for name in sorted(topics)).split())


def letters(first: int, count: int) -> torch.Tensor:
    words = "".join(letter if letter in LETTERS else " " for letter in manual().lower()).split()
    return torch.tensor([LETTERS.index(letter) for letter in " ".join(words)[first : first + count]])


@cache
def next_letter(examples: int, context: int, first: int = 0) -> Data:
    windows = letters(first, examples + context).unfold(0, context + 1, 1)
    return windows[:, :-1].clone(), windows[:, -1].clone()


@cache
def letter_sequences(examples: int, length: int, first: int = 0) -> Data:
    text = letters(first, examples * length + 1)
    return text[:-1].view(examples, length), text[1:].view(examples, length)


def sequence_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def mlp(inputs: int, hidden: int, activation: type[nn.Module], outputs: int = 10, dropout: float = 0.0) -> nn.Module:
    dropping = [nn.Dropout(dropout)] if dropout else []
    return nn.Sequential(nn.Linear(inputs, hidden), activation(), *dropping, nn.Linear(hidden, outputs))


def letter_mlp(context: int, width: int, hidden: int, dropout: float = 0.0) -> nn.Module:
    head = mlp(context * width, hidden, nn.Tanh, len(LETTERS), dropout)
    return nn.Sequential(nn.Embedding(len(LETTERS), width), nn.Flatten(), *head.children())


def cnn(channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        nn.Conv2d(1, channels, 3, bias=False),
        nn.BatchNorm2d(channels),
        nn.ReLU(),
        nn.Conv2d(channels, channels, 3, bias=False),
        nn.BatchNorm2d(channels),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(channels, 10),
    )


class LetterTransformer(nn.Module):
    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.letters = nn.Embedding(len(LETTERS), width)
        self.positions = nn.Parameter(0.1 * torch.randn(length, width))
        self.block = nn.TransformerEncoderLayer(width, 2, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, len(LETTERS))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(length))

    def forward(self, letters: torch.Tensor) -> torch.Tensor:
        hidden = self.block(self.letters(letters) + self.positions, self.mask, is_causal=True)
        return self.head(self.norm(hidden))


@cache
def _pretrained(examples: int, length: int) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    """The model, the text in its tokens, and the tokens that occur."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(PRETRAINED)
    tokens = torch.tensor(tokenizer(manual(), verbose=False)["input_ids"][: examples * length + 1])
    return AutoModel.from_pretrained(PRETRAINED).eval(), tokens, tokens.unique()


@cache
def last_block_inputs(examples: int, length: int) -> Data:
    """The frozen blocks are run once. Targets count the tokens that occur."""
    model, tokens, occurring = _pretrained(examples, length)
    with torch.no_grad():
        pieces = tokens[:-1].view(examples, length).split(32)
        inputs = torch.cat([model(piece, output_hidden_states=True).hidden_states[-2] for piece in pieces])
    return inputs, torch.searchsorted(occurring, tokens[1:]).view(examples, length)


class LastBlock(nn.Module):
    """distilgpt2's last block, without dropout, under its frozen head cut to the tokens that occur."""

    def __init__(self, examples: int, length: int) -> None:
        super().__init__()
        model, _, occurring = _pretrained(examples, length)
        self.block = model.h[-1]
        self.norm = model.ln_f.requires_grad_(False)
        self.register_buffer("head", model.wte.weight.detach()[occurring])
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(length)[None, None])

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.norm(self.block(hidden, attention_mask=self.mask)) @ self.head.T
