"""Functions that nest a backward, on the executor and plainly. The plain one is the truth."""

import torch

from safecheckpoint import reentrant


def nesting_function(stackless):
    """``apply(body, *inputs)`` runs ``body`` without a graph, and again inside the backward."""

    def steps(ctx, gradients, ask_grad, ask_backward):
        inputs = [t.detach().requires_grad_(t.requires_grad) for t in ctx.saved_tensors]
        with torch.enable_grad():
            outputs = ctx.body(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        if getattr(ctx.body, "accumulates", True):
            yield ask_backward(outputs, gradients)
            return None, *(t.grad for t in inputs)
        wanted = [t for t in inputs if t.requires_grad]
        found = iter((yield ask_grad(outputs, wanted, gradients, allow_unused=True)))
        return None, *(next(found) if t.requires_grad else None for t in inputs)

    class Nest(reentrant.Function if stackless else torch.autograd.Function):
        @staticmethod
        def forward(ctx, body, *inputs):
            ctx.body = body
            ctx.save_for_backward(*inputs)
            return getattr(body, "shortcut", body)(*inputs)

        @staticmethod
        def backward(ctx, *gradients):
            if stackless:
                return steps(ctx, gradients, reentrant.grad, reentrant.backward)
            running = steps(ctx, gradients, torch.autograd.grad, torch.autograd.backward)
            try:
                running.send(next(running))
            except StopIteration as stop:
                return stop.value

    return Nest.apply


nest, nest_plainly = nesting_function(True), nesting_function(False)


def recurse(apply, shape, levels, x, on_level=lambda level: None, accumulates=True):
    """Each level's body is ``shape`` around the next level."""

    def level(number, t):
        def body(u):
            on_level(number)
            return u.sin() if number == levels else shape(lambda v: level(number + 1, v), u)

        body.shortcut, body.accumulates = torch.clone, accumulates
        return apply(body, t)

    return level(1, x)


def with_backward(backward):
    class Custom(reentrant.Function):
        @staticmethod
        def forward(ctx, t):
            return t.clone()

    Custom.backward = staticmethod(backward)
    return Custom.apply
