"""A backward nested 2,000 deep overflowed the stack.

Newer releases move to pool threads, which can still be at work when the interpreter exits, and then
abort it. The overflow is reported in https://github.com/pytorch/pytorch/issues/18566
"""

import torch


class Descend(torch.autograd.Function):
    """Its backward applies it again, and adds one to the gradient for each level."""

    @staticmethod
    def forward(ctx, x, levels):
        ctx.levels = levels
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return (gradient + depth_reached(ctx.levels - 1) if ctx.levels > 1 else gradient), None


def depth_reached(levels):
    with torch.enable_grad():
        x = torch.zeros(1, requires_grad=True)
        Descend.apply(x, levels).backward()
    return int(x.grad.item())


depth = depth_reached(2000)
print("depth", depth, flush=True)
assert depth == 2000
