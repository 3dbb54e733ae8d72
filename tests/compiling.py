"""What the tests of torch.compile share."""

import functools

import pytest
import torch
import torch._inductor.config
import torch.utils.checkpoint

# Inductor would try each vector instruction set in a process of its own, for 20 seconds in all.
torch._inductor.config.cpp.vec_isa_ok = False

BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
torchs = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)


def saved_bytes(model, x):
    """Run a step, and return how much its forward saved for its backward."""
    sizes = []

    def note(tensor):
        sizes.append(tensor.nbytes)
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = model(x).sum()
    loss.backward()
    return sum(sizes)
