"""After a backward failed with a Python node still queued, the process never exited.

Freeing that node at thread exit waited for a GIL that no longer existed.
Reported in https://github.com/pytorch/pytorch/issues/73961
"""

import signal

import torch

signal.alarm(20)


class Queued(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def step():
    x = torch.ones(3, requires_grad=True)
    waiting = Queued.apply(x)
    failing = x.exp()
    total = waiting + failing
    failing.add_(1)
    total.sum().backward()


try:
    step()
except RuntimeError as error:
    print("reported:", "modified by an inplace operation" in str(error), flush=True)
else:
    raise SystemExit("the in-place change went unnoticed")
