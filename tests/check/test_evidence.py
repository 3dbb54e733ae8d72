"""An error needs evidence that the result is wrong, and such evidence must not be missed."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, in_backward, leaf, outcome, plain, train
from torch import nn

from safecheckpoint import CheckpointError, CheckpointWarning, budget, checkpoint


@pytest.mark.parametrize("rows", [6, 512])
def test_a_zero_initialised_layer_does_not_hide_its_input(rows):
    """Nothing after the layer shows the difference, and its weight's gradient was wrong."""
    control, hint = nn.Linear(8, 8), torch.randn(rows, 8)
    nn.init.zeros_(control.weight)
    out = checkpoint(lambda t: (t + control(hint + in_backward())).tanh(), leaf(rows, 8))
    with pytest.raises(CheckpointError, match="other values"):
        out.sum().backward()


def padded_rows(t):
    padded = torch.full((12, 8), 7.0 if in_backward() else -3.0)  # as torch.empty might leave it
    padded[:6] = t
    return padded.sin()[:6]


def padded_experts(t):
    offsets = torch.tensor([16, 32], dtype=torch.int32)
    up, down = torch.randn(2, 2, 16, 16, dtype=torch.bfloat16, requires_grad=True)
    h = torch._grouped_mm(
        torch.cat([t.repeat(8, 2)[:32], torch.zeros(16, 16)]).bfloat16(), up, offs=offsets
    )
    h.data[32:] = 7.0 if in_backward() else -3.0
    return torch._grouped_mm(F.silu(h), down, offs=offsets)[:32]


def test_padding_that_nothing_reads_is_one_warning():
    """Uninitialised rows differ harmlessly, and used to stop the run."""
    expected = outcome(lambda ckpt: train(ckpt, padded_rows, steps=3), plain)
    with pytest.warns(CheckpointWarning, match="outputs are the same") as caught:
        assert outcome(lambda ckpt: train(ckpt, padded_rows, steps=3), checkpoint) == expected
    assert len(caught) == 1


@pytest.mark.skipif(torch.__version__ < (2, 10), reason="no grouped_mm on the CPU")
@pytest.mark.filterwarnings("ignore:.*outputs are the same")
def test_the_padding_of_grouped_experts_is_no_error():
    assert_same(lambda ckpt: train(ckpt, padded_experts, steps=3))


def test_a_saved_tensor_is_clamped_through_data_under_budget_zero():
    """It was sampled before the clamp in one pass, and after it in the other."""

    def block(t):
        probability = t.sigmoid()
        probability.data.clamp_(0.4, 0.6)
        return probability.sin()

    with budget(0):
        assert_same(lambda ckpt: train(ckpt, block))
