"""Sibling checkpoints overflowed a low recursion limit.

The engine started each sibling's backward inside the one before. Newer releases overflow for
another reason: the first call imports the compiler.
Reported in https://github.com/pytorch/pytorch/issues/18566
"""

import sys

import torch
from torch.utils.checkpoint import checkpoint

layer, x = torch.nn.Linear(1, 1), torch.ones(1, requires_grad=True)
sys.setrecursionlimit(100)
for siblings in (400, 150, 100):
    x.grad = None
    torch.stack([checkpoint(layer, x) for _ in range(siblings)]).sum().backward()
    counted = round(x.grad.item() / layer.weight.item())
    print("siblings", counted)
    assert counted == siblings
