"""A lock held around a nested backward still deadlocks if the nested work is on another device.

The waiting thread has nothing else to do, so it starts the sibling branch, which wants the lock.
It is what remains of https://github.com/pytorch/pytorch/issues/18566
"""

import faulthandler
import threading
import time

import torch
from second_device import movers

to_device, to_cpu = movers()
to_device(torch.ones(1))  # starting CUDA can take longer than the watchdog allows
faulthandler.dump_traceback_later(10, exit=True)
lock = threading.Lock()


def stay_busy(_gradient):
    # Nested work that ends before the waiting thread looks for more would hide the fault.
    time.sleep(1)


class Locked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 3

    @staticmethod
    def backward(ctx, gradient):
        with lock, torch.enable_grad():
            x = torch.ones(1, requires_grad=True)
            on_device = to_device(x) * 3
            on_device.register_hook(stay_busy)
            to_cpu(on_device).backward(gradient)
        return x.grad


left, right = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
(Locked.apply(left) + Locked.apply(right)).backward()
print("gradients", left.grad.item(), right.grad.item(), flush=True)
assert left.grad.item() == right.grad.item() == 3
