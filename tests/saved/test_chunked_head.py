"""examples/chunked_head.py, which docs/fitting.md quotes."""

import inspect

import pytest
import torch
from helpers import ROOT, assert_same, leaf, python
from torch import nn
from torch.nn import functional as F

from examples.chunked_head import chunked_loss


def test_it_gives_the_loss_and_the_gradients_of_the_whole_head():
    def program(ckpt):
        head, hidden, targets = nn.Linear(8, 50), leaf(3, 7, 8), torch.randint(50, (3, 7))
        targets[0, :5] = -100
        loss = chunked_loss(head, hidden, targets, 4, ckpt)
        loss.backward()
        whole = F.cross_entropy(head(hidden).flatten(0, 1), targets.flatten())
        gradients = torch.autograd.grad(whole, [hidden, head.weight])
        torch.testing.assert_close([loss, hidden.grad, head.weight.grad], [whole, *gradients])
        return loss, hidden.grad, head

    assert_same(program)


def test_the_docs_quote_it():
    assert inspect.getsource(chunked_loss) in (ROOT / "docs" / "fitting.md").read_text()


@pytest.mark.slow
def test_only_the_chunks_lower_the_peak():
    lines = python(ROOT / "examples" / "chunked_head.py").stdout.splitlines()
    plain, layers, chunked = (float(line[38:].split()[0]) for line in lines)
    assert layers > 0.85 * plain and chunked < 0.3 * plain
