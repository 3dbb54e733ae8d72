"""Hooks that a region registers, and hooks that are active around it."""

import pytest
import torch
from helpers import assert_same, leaf, loss_of, mlp, outcome, stock, train
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from safecheckpoint import CheckpointWarning, checkpoint


def test_each_forward_replaces_its_gradient_hook():
    """The handle is out of reach, so restoring the hooks left one that it could not remove."""
    handles = {}

    class Damped(nn.Linear):
        def forward(self, t):
            if self in handles:
                handles[self].remove()
            handles[self] = self.weight.register_hook(lambda gradient: gradient / 4)
            return super().forward(t).tanh()

    assert_same(lambda ckpt: (train(ckpt, net := Damped(8, 8), steps=3), net))


@pytest.mark.parametrize("reentrant", [False, True])
def test_hooks_count_the_pending_uses_of_a_weight(reentrant):
    """Opacus does so on the weight itself, and the count never came back to zero."""

    def on_forward(module, _args, output):
        def on_gradient(_gradient):
            module.weight.pending -= 1

        if torch.is_grad_enabled():
            module.weight.pending += 1
            output.register_hook(on_gradient)

    def program(ckpt):
        net = mlp()
        net[0].weight.pending = 0
        net[0].register_forward_hook(on_forward)
        return train(ckpt, net, use_reentrant=reentrant), net[0].weight.pending

    assert_same(program)


def test_a_backward_hook_writes_to_the_module_between_recomputes():
    def program(ckpt):
        net = mlp()
        net.norms = []
        net[3].register_full_backward_hook(lambda _, __, out: net.norms.append(out[0].norm()))
        return train(ckpt, net, calls=3), net.norms

    assert_same(program)


def test_an_optimizer_steps_inside_the_backward():
    @torch.no_grad()
    def descend(parameter):
        parameter -= parameter.grad / 10
        parameter.grad = None

    def program(ckpt):
        layers = nn.ModuleList(mlp() for _ in range(3))
        for parameter in layers.parameters():
            parameter.register_post_accumulate_grad_hook(descend)
        for _ in range(2):
            h = leaf()
            for index in range(3):
                h = ckpt(lambda t, i=index: layers[i](t), h)
            loss_of(h).backward()
        return layers

    assert_same(program)


def test_a_custom_backward_finds_the_attributes_of_its_saved_weight():
    """It got a detached alias, and so missed the accumulator that fused kernels add into."""

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, t, weight):
            ctx.save_for_backward(t, weight)
            return t @ weight

        @staticmethod
        def backward(ctx, gradient):
            t, weight = ctx.saved_tensors
            weight.main_grad += t.T @ gradient
            return gradient @ weight.T, None

    def program(ckpt):
        weight = nn.Parameter(torch.randn(8, 8))
        weight.main_grad = torch.zeros(8, 8)
        return train(ckpt, lambda t: Fused.apply(t.sin(), weight).sin()), weight.main_grad

    assert_same(program)


def test_hooks_that_compress_the_input_are_named_and_stop_nothing():
    """The recompute then starts from rounded values, as torch's does, and that was an error."""

    def program(ckpt):
        with saved_tensors_hooks(torch.Tensor.bfloat16, torch.Tensor.float):
            return train(ckpt, mlp())

    with pytest.warns(CheckpointWarning, match="hooks around it lose precision"):
        assert outcome(program, checkpoint) == outcome(program, stock)


def test_a_pack_hook_is_called_as_torch_calls_it():
    """It ran with gradients on, and got a mask once for each layer that took it by keyword."""
    packed, mask, h = [], torch.ones(6, 8), leaf()

    def pack(tensor):
        packed.append((torch.is_grad_enabled(), tensor.data_ptr() == mask.data_ptr()))
        return tensor.detach().numpy()

    with saved_tensors_hooks(pack, torch.from_numpy):
        for _ in range(3):
            h = checkpoint(lambda t, mask: (t * mask).sin(), h, mask=mask)
    h.sum().backward()
    assert packed == [(False, False)] * 3
