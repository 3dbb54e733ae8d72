"""The engine ran an ordinary backward in the middle of a nested one.

Nested work should finish first. Otherwise its stack frames and its memory stay while other
branches run. Discussed in https://github.com/pytorch/pytorch/issues/18566
"""

import torch

order = []


class Plain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        order.append("plain")
        return gradient


class Nested(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, inner):
        ctx.inner = inner
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        order.append("nested")
        for result in ctx.inner:
            result.backward()
        return gradient, None


def leaf():
    return torch.ones(1, requires_grad=True)


# The inner levels are older than the plain node, so age alone would let that one go first.
inner = []
for _ in range(9):
    inner = [Nested.apply(leaf(), inner)]
(Plain.apply(leaf()) * Nested.apply(leaf(), inner)).backward()
print("plain ran after", order.index("plain"), "nested calls")
assert order == ["nested"] * 10 + ["plain"]
