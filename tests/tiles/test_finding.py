"""Which module apply takes for the head."""

import pytest
import torch
from helpers import mlp
from tiles.language_model import REAL, Model, batch
from torch import nn

from safecheckpoint import apply, report
from safecheckpoint._apply.forward import HeadForward


def heads(model):
    return [name for name, module in model.named_modules() if HeadForward.of(module)]


def test_the_widest_layer_outside_the_blocks():
    model = Model()
    model.layers = nn.Sequential(*(nn.Sequential(nn.Linear(8, 99), nn.Linear(99, 8)) for _ in "ab"))
    model.value = nn.Linear(8, 9)
    assert apply(model).names == ["layers.0", "layers.1"] and heads(model) == []
    apply(model, head=True)
    assert heads(model) == ["head"]
    apply(model, head=model.value)
    assert heads(model) == ["head", "value"]


def test_the_head_is_never_a_block_and_needs_none():
    model = Model()
    assert "head" not in apply(model, nn.Linear, head=True).names
    assert "head" not in apply(model, nn.Linear).names
    assert apply(Model(), [], head=True).names == []
    apply(flat := nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 99)), head=True)
    assert heads(flat) == ["1"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"head": True}, ValueError, "found no output layer"),
        ({"head": "0"}, TypeError, "get_submodule"),
        ({"head": None}, TypeError, "head must be"),
        ({"head": nn.Linear(8, 9)}, ValueError, "must be a submodule"),
        ({"head": True, "where": "Missing"}, ValueError, "no submodule that matches"),
    ],
)
def test_bad_input_leaves_the_model_as_it_was(arguments, error, message):
    model = nn.Sequential(mlp(), mlp(), nn.Linear(8, 2))
    with pytest.raises(error, match=message):
        apply(model, **arguments)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_head_that_is_checkpointed_is_refused():
    model = Model()
    apply(model, "head")
    with pytest.raises(ValueError, match="earlier apply"):
        apply(model, head=True)


def test_the_report_says_when_there_was_nothing_to_defer():
    model = Model(classes=4)
    apply(model, head=model.head)
    with report() as seen:
        assert type(model(batch(4)[0])) is torch.Tensor
    assert f"went to {REAL}: it made no widening call" in str(seen)
