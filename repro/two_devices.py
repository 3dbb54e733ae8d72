"""A checkpoint that crossed devices, beside a slow branch on the second one, crashed.

The nested backward finished on another thread than the one that waited for it. On newer releases
the device's thread can still abort the exit. Reported in
https://github.com/pytorch/pytorch/issues/11732 and https://github.com/pytorch/pytorch/issues/15791
"""

import faulthandler
import time

import torch
from second_device import movers
from torch.utils.checkpoint import checkpoint

faulthandler.dump_traceback_later(60, exit=True)
to_device, to_cpu = movers()


class Slow(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(0.05)
        return gradient


a, b = torch.ones(4, requires_grad=True), torch.ones(4, requires_grad=True)
crossing = checkpoint(lambda t: to_device(t * t) * 2, a)
slow = Slow.apply(to_device(b) * 3)
to_cpu(crossing + slow).sum().backward()
print("gradients", a.grad.sum().item(), b.grad.sum().item(), flush=True)
assert a.grad.tolist() == [4] * 4 and b.grad.tolist() == [3] * 4
