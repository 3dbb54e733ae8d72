"""After a backward fails in a worker thread, the process often aborts at exit.

The failed call leaves Python nodes in the thread's queue. They are freed as the thread ends, which
is after join() has returned, and so perhaps while the interpreter shuts down.
It is the threaded form of https://github.com/pytorch/pytorch/issues/73961
"""

import threading

import torch


class Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fails):
        ctx.fails = fails
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        if ctx.fails:
            raise ValueError("this branch fails")
        return gradient, None


def work():
    x = torch.ones(3, requires_grad=True)
    try:
        torch.stack([Step.apply(x, index == 999) for index in range(1000)]).sum().backward()
    except ValueError as error:
        print("reported:", error, flush=True)


worker = threading.Thread(target=work)
worker.start()
worker.join()
