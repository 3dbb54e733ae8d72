"""A lock held around a nested backward deadlocked the engine.

While it waited for the nested call, the thread picked up the sibling branch, which wanted the same
lock. Reported in https://github.com/pytorch/pytorch/issues/18566
"""

import faulthandler
import threading

import torch

faulthandler.dump_traceback_later(20, exit=True)
lock = threading.Lock()


class Locked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        with torch.enable_grad():
            ctx.inner = x.detach().requires_grad_()
            ctx.result = ctx.inner * 3
        return ctx.result.detach()

    @staticmethod
    def backward(ctx, gradient):
        with lock:
            ctx.result.backward(gradient)
        return ctx.inner.grad


left, right = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
(Locked.apply(left) + Locked.apply(right)).backward()
print("gradients", left.grad.item(), right.grad.item())
assert left.grad.item() == right.grad.item() == 3
