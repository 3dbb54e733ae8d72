"""Regions that cannot be replayed keep their activations, and say so once."""

import warnings

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from helpers import assert_kept, assert_same, forget_sites, leaf, mlp
from torch import nn

from safecheckpoint import CheckpointError, CheckpointWarning, budget, checkpoint
from safecheckpoint._state import limits
from safecheckpoint._state.limits import COPIED_BYTES, MAX_ITEMS


def test_an_input_changed_in_place():
    def program(ckpt):
        net, x = nn.Sequential(nn.ELU(inplace=True), mlp()), leaf()
        for _ in range(3):
            h = x * 2
            ckpt(net, h).sum().backward()
        return x.grad, h, net

    assert_kept(program, r"test_keep.py:\d+.*input in place.*inplace=False")


class Table(nn.Module):
    def __init__(self, size, through_data, as_parameter=False):
        super().__init__()
        self.through_data = through_data
        table = torch.ones(size)
        self.table = nn.Parameter(table, requires_grad=False) if as_parameter else nn.Buffer(table)

    def forward(self, t):
        out = (t + self.table[:8]).sin()
        (self.table.data if self.through_data else self.table).mul_(0.5)
        return out.sin()


def table_program(*options):
    def program(ckpt):
        module, x = Table(*options), leaf()
        ckpt(module, x).sum().backward()
        return x.grad, module

    return program


@pytest.mark.parametrize("through_data", [False, True])
def test_a_large_buffer_is_copied_at_once_or_after_one_kept_call(through_data, monkeypatch):
    assert_same(table_program(COPIED_BYTES // 4, through_data))
    forget_sites()
    larger = table_program(COPIED_BYTES // 4 + 1, through_data)
    assert_kept(larger, "Table.table.*later calls will copy it")
    assert_same(larger)
    monkeypatch.setattr(limits, "MAX_COPY_BYTES", COPIED_BYTES)
    assert_kept(larger, "Table.table.*too large to copy .over 1.0 MiB")


@pytest.mark.parametrize("through_data", [False, True])
def test_a_parameter_that_the_region_updates(through_data):
    assert_kept(table_program(8, through_data, True), "parameter Table.table")


class GrowsAWeight(nn.Module):
    def forward(self, t):
        if not hasattr(self, "weight"):
            self.weight = nn.Parameter(torch.randn(8))
        return t * self.weight


@pytest.mark.parametrize("make", [lambda: nn.LazyLinear(8), nn.LazyBatchNorm1d, GrowsAWeight])
def test_a_lazy_module_is_kept_once_and_then_recomputed(make):
    def program(ckpt):
        net, x = nn.Sequential(make(), nn.Dropout(), nn.Tanh()), leaf()
        for _ in range(2):
            ckpt(net, x).sum().backward()
        return x.grad, net

    assert_kept(program, "lazy module")
    assert_same(program)


@pytest.mark.parametrize("restricted", [False, True])
def test_backward_inside(restricted):
    def program(ckpt):
        probe, x = mlp(), leaf()

        def block(t):
            probe(t.detach()).sum().backward(inputs=[probe[0].weight] if restricted else None)
            return t.sin().sin()

        ckpt(block, x).sum().backward()
        return x.grad, probe

    assert_kept(program, r"backward\(\) ran inside")


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.vmap, torch.func.jacfwd])
def test_under_a_transform(transform):
    def program(ckpt):
        return transform(lambda t: ckpt(lambda u: u.sin().exp(), t))(torch.randn(3, 2))

    assert_kept(program, "torch.func")


def test_under_forward_mode():
    def program(ckpt):
        x = leaf()
        with forward_ad.dual_level():
            out = ckpt(lambda t: t.exp().sin(), forward_ad.make_dual(x, torch.ones_like(x)))
            tangent = forward_ad.unpack_dual(out).tangent
        tangent.sum().backward()
        return x.grad

    assert_kept(program, "forward-mode AD")


def test_a_list_too_long_to_copy():
    def program(ckpt):
        x, scales = leaf(), list(range(MAX_ITEMS + 1))
        ckpt(lambda t, s: (t * s.pop()).sin(), x, scales).sum().backward()
        return x.grad, len(scales)

    assert_kept(program, "too long to copy")


def test_each_call_site_warns():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            checkpoint(torch.tanh_, leaf() * 2)
            checkpoint(torch.tanh_, leaf() * 2)
    assert [(w.category, w.filename) for w in caught] == [(CheckpointWarning, __file__)] * 2


def test_budget_zero_has_nothing_left_to_keep():
    with budget(0), pytest.raises(CheckpointError, match=r"(?s)budget\(0\).*input in place"):
        checkpoint(torch.tanh_, leaf() * 2)


def test_a_transform_inside_names_the_remedy():
    with pytest.raises(CheckpointError, match='reentrant="executor"'):
        checkpoint(torch.func.grad(lambda t: t.sin().sum()), leaf())


def test_a_backward_inside_that_unpacks_nothing():
    """No unpack gave it away, so the recompute added its gradient a second time."""

    def program(ckpt):
        weight = nn.Parameter(torch.ones(3))
        ckpt(lambda t: (weight.sum().backward(), t.sin())[1], leaf()).sum().backward()
        return weight.grad

    assert_kept(program, "backward")
