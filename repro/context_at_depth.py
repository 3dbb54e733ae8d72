"""Context variables vanish 60 levels down a nested backward, where the engine changes threads.

Autocast is checked with them, because any remedy that uses threads must carry it too.
The change of threads is the engine's answer to https://github.com/pytorch/pytorch/issues/18566
"""

import contextvars

import torch

request = contextvars.ContextVar("request", default=None)
intact = []


class Descend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, levels):
        ctx.levels = levels
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        is_cast = (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.bfloat16
        intact.append(request.get() == ctx.levels and is_cast)
        if ctx.levels > 1:
            descend(ctx.levels - 1)
        return gradient, None


def descend(levels):
    token = request.set(levels)
    with torch.enable_grad():
        Descend.apply(torch.zeros(1, requires_grad=True), levels).backward()
    request.reset(token)


with torch.autocast("cpu", dtype=torch.bfloat16):
    descend(200)
print("intact at", sum(intact), "of", len(intact), "levels", flush=True)
assert all(intact)
