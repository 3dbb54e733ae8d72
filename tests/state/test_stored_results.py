"""Values that have a graph and that a module keeps, in objects that are not looked into."""

import dataclasses
import types

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, leaf, loss_of, outcome, plain, train
from torch import nn
from torch.distributions import Normal

from safecheckpoint import CheckpointWarning, checkpoint


@dataclasses.dataclass(slots=True)
class Condition:
    embedding: torch.Tensor


# Each pair stores two tensors, and reads something of them back.
HOLDERS = {
    "iterator": (lambda a, b: iter([a, b]), lambda held: 0),
    "dict view": (lambda a, b: {"a": a, "b": b}.values(), sum),
    "slots": (
        lambda a, b: types.SimpleNamespace(all=[Condition(a), Condition(b)]),
        lambda held: sum(each.embedding for each in held.all),
    ),
    "distributions": (lambda a, b: [Normal(a, 1.0), Normal(b, 1.0)], lambda held: held[-1].mean),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_an_attribute_that_holds_earlier_results(holder):
    store, read = HOLDERS[holder]

    class Decoder(nn.Linear):
        def block(self, t):
            return self(t + read(self.held)).tanh()

    def program(ckpt):
        decoder = Decoder(8, 8)
        for _ in range(3):
            decoder.held = store(decoder(leaf()), decoder(leaf()))
            loss_of(ckpt(decoder.block, leaf())).backward()
        return decoder

    assert_same(program)


def test_a_weight_that_each_forward_normalises_beside_a_counter():
    """No flag guards that write, so it is repeated as on torch, and is then taken back."""

    class Cosine(nn.Linear):
        calls = 0

        def forward(self, t):
            self.weight.data = F.normalize(self.weight.data, dim=1)
            self.calls += 1
            return super().forward(t).tanh()

    def program(ckpt):
        train(ckpt, head := Cosine(8, 8), steps=3)
        return head.weight.data, head.calls

    expected = outcome(program, plain)
    with pytest.warns(CheckpointWarning):
        assert outcome(program, checkpoint) == expected
