"""An error needs evidence that the result is wrong, and such evidence must not be missed."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, in_backward, leaf, outcome, plain, recomputes, train
from torch import nn

from safecheckpoint import CheckpointError, CheckpointWarning, budget, checkpoint, report


@pytest.mark.parametrize("rows", [6, 512])
def test_a_zero_initialised_layer_does_not_hide_its_input(rows):
    """Nothing after the layer shows the difference, and its weight's gradient was wrong."""
    control, hint = nn.Linear(8, 8), torch.randn(rows, 8)
    nn.init.zeros_(control.weight)
    out = checkpoint(lambda t: (t + control(hint + in_backward())).tanh(), leaf(rows, 8))
    with pytest.warns(CheckpointWarning, match="other values.*gradients may be wrong"):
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


def shuffled_rows(t):
    """An atomic counter deals the rows into their slots in any order."""
    order = torch.arange(6).roll(int(in_backward()))
    return t[order].sin()[order.argsort()]


def padding_times_zero(t):
    rows = torch.cat([t, torch.full((2, 8), float(in_backward()))])
    return torch.eye(6, 8) @ rows.sin()


@pytest.mark.parametrize("block", [shuffled_rows, padding_times_zero])
def test_the_outputs_decide_and_later_steps_run_only_once(block):
    runs = []

    def counted(t):
        runs.append(in_backward())
        return block(t)

    with pytest.warns(CheckpointWarning, match="outputs are the same") as caught:
        train(checkpoint, counted, steps=4)
    assert len(caught) == 1 and sum(runs) == 2 + 3


def test_a_warning_does_not_excuse_outputs_that_differ_later():
    drifts = iter([0, 0, 0, 0, 1])
    with pytest.warns(CheckpointWarning), pytest.raises(CheckpointError, match="other values"):
        train(checkpoint, lambda t: padded_rows(t + next(drifts)))


def test_the_outputs_do_not_speak_for_a_loss_that_is_stored():
    stored = []
    out = checkpoint(lambda t: (stored.append((t + in_backward()).sin()), t.cos())[1], leaf())
    with pytest.raises(CheckpointError, match="other values"):
        (out + stored[0]).sum().backward()


def test_other_operators_are_an_error_though_the_outputs_agree():
    """So it is with TorchScript, which saves other tensors once it has optimised a function."""

    def block(t):
        return (t * 2).neg().sin().neg() if in_backward() else (t * 2).sin()

    with pytest.raises(CheckpointError, match="TorchScript"):
        checkpoint(block, leaf()).sum().backward()


def test_an_empty_save_of_a_built_in_operator_is_no_request_to_recompute():
    """BatchNorm saves empty tensors in eval mode, which made a budget release its region."""
    norm = nn.BatchNorm1d(8).eval()
    contexts = contextlib.nullcontext(), contextlib.nullcontext()
    with budget("1GiB"), report() as seen:
        checkpoint(lambda t: norm(t.sin()), leaf(), context_fn=lambda: contexts).sum().backward()
    assert recomputes(seen) == 0 < seen.rows[0]["kept_bytes"]


def test_a_saved_tensor_is_clamped_through_data_under_budget_zero():
    """It was sampled before the clamp in one pass, and after it in the other."""

    def block(t):
        probability = t.sigmoid()
        probability.data.clamp_(0.4, 0.6)
        return probability.sin()

    with budget(0):
        assert_same(lambda ckpt: train(ckpt, block))
