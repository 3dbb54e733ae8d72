"""A nested backward overflows Python's stack before the engine moves to a new thread.

The engine counts 60 levels, however many frames each takes and whatever the recursion limit is.
It is what remains of https://github.com/pytorch/pytorch/issues/18566
"""

import sys

import torch


class Descend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, levels, helpers):
        ctx.levels, ctx.helpers = levels, helpers
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        below = depth_reached(ctx.levels - 1, ctx.helpers, ctx.helpers) if ctx.levels > 1 else 0
        return gradient + below, None, None


def depth_reached(levels, helpers, frames_to_go):
    if frames_to_go:
        return depth_reached(levels, helpers, frames_to_go - 1)
    with torch.enable_grad():
        x = torch.zeros(1, requires_grad=True)
        Descend.apply(x, levels, helpers).backward(torch.ones(1))
    return int(x.grad.item())


for limit, helpers in ((150, 0), (150, 40), (1000, 40)):
    sys.setrecursionlimit(limit)
    depth = depth_reached(300, helpers, 0)
    print(f"limit {limit}, {helpers} helper frames: depth {depth}", flush=True)
    assert depth == 300
