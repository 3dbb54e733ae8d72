"""Checkpointed layers got no gradient when their input needed none.

The reentrant checkpoint sees only its arguments, so its output did not require grad either.
Reported in https://github.com/pytorch/pytorch/issues/33962
"""

import sys

import torch
from torch.utils.checkpoint import checkpoint

CHOICES = {
    "none": [],
    "all": [0, 1, 2, 3],
    "all but the first": [1, 2, 3],
    "all but the last": [0, 1, 2],
    "neither end": [1, 2],
}


def gradients(checkpointed):
    torch.manual_seed(0)
    layers, h = torch.nn.ModuleList([torch.nn.Linear(4, 4) for _ in range(4)]), torch.randn(2, 4)
    for index, layer in enumerate(layers):
        h = checkpoint(layer, h) if index in checkpointed else layer(h)
    if h.requires_grad:
        h.sum().backward()
    return [parameter.grad for parameter in layers.parameters()]


failures = 0
for name, checkpointed in CHOICES.items():
    got, expected = gradients(checkpointed), gradients([])
    right = sum(got[i] is not None and torch.equal(got[i], expected[i]) for i in range(8))
    print(f"{name}: {right} of 8 gradients")
    failures += right != 8
sys.exit(failures)
