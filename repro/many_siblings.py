"""Two thousand sibling checkpoints overflowed the stack at the default recursion limit.

Each sibling's backward ran inside the one before.
The cause is reported in https://github.com/pytorch/pytorch/issues/18566
"""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(10, 1000), nn.ReLU(), nn.Linear(1000, 10)).double()
batches = torch.randn(2000, 1, 10, dtype=torch.float64)


def gradients(call):
    inputs = [batch.clone().requires_grad_() for batch in batches]
    torch.stack([call(net, x) for x in inputs]).mean().backward()
    return torch.stack([x.grad for x in inputs])


same = torch.equal(gradients(checkpoint), gradients(lambda function, x: function(x)))
print("same gradients", same)
assert same
