"""Checkpoint Functions of the kinds that libraries write for themselves."""

import torch


class BareCheckpoint(torch.autograd.Function):
    """The diffusion kind: it is given the weights as inputs, and rewinds nothing."""

    @staticmethod
    def forward(ctx, block, x, *weights):
        ctx.block, ctx.x, ctx.weights = block, x, weights
        return block(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            y = ctx.block(x)
        return None, *torch.autograd.grad(y, (x, *ctx.weights), gradient, allow_unused=True)


class OffloadingCheckpoint(torch.autograd.Function):
    """The fine-tuning kind: it stores a copy of the input, and rewinds torch's stream."""

    is_second_pass = False

    @staticmethod
    def forward(ctx, block, x, *others):
        ctx.block, ctx.copy, ctx.others, ctx.stream = (
            block,
            x.clone(),
            others,
            torch.get_rng_state(),
        )
        return block(x, *others)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.copy.detach().requires_grad_()
        with torch.random.fork_rng([]), torch.enable_grad():
            torch.set_rng_state(ctx.stream)
            OffloadingCheckpoint.is_second_pass = True
            try:
                y = ctx.block(x, *ctx.others)
            finally:
                OffloadingCheckpoint.is_second_pass = False
        y.backward(gradient)
        return None, x.grad, *[None] * len(ctx.others)


def bare(block, x):
    return BareCheckpoint.apply(block, x, *block.parameters())


def offloading(block, x, *others):
    return OffloadingCheckpoint.apply(block, x, *others)


def named(name, module=__name__, **methods):
    """A new Function that works as ``OffloadingCheckpoint`` does, but for these methods."""
    methods = {
        "forward": OffloadingCheckpoint.forward,
        "backward": OffloadingCheckpoint.backward,
        **methods,
    }
    namespace = {key: staticmethod(method) for key, method in methods.items()}
    return type(name, (torch.autograd.Function,), {"__module__": module, **namespace})
