"""A model whose batches choose its branches."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from safe_modules.fixes._repro.ranks import random_tensor


class Towers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Linear(8, 8)
        self.towers = nn.ModuleDict({"a": nn.Linear(8, 8), "b": nn.Linear(8, 8), "c": nn.Linear(8, 8, bias=False)})
        self.head = nn.Linear(8, 2)

    def forward(self, batch: int, rank: int, route: str) -> Tensor:
        bias = self.stem.bias
        x = self.stem(random_tensor(4, 8, seed=10 * batch + rank).to(bias.device, bias.dtype)).tanh()
        for letter in route:
            x = x + self.tower(letter, x).tanh()
        return self.head(x).square().mean()

    def tower(self, letter: str, x: Tensor) -> Tensor:
        return self.towers[letter](x)
