"""A covered Function whose callable reads a tensor that has a graph, as a decoder's layer does."""

import functools
import threading

import pytest
import torch
from helpers import Storages, assert_same, leaf, loss_of, mlp, outcome, plain
from own_checkpoints import OffloadingCheckpoint, bare, named, offloading
from torch import nn

from safecheckpoint import CheckpointWarning

pytestmark = pytest.mark.usefixtures("patched")


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerDecoderLayer(8, 2, 16, dropout=0.2)

    def forward(self, t, memory=None):
        return self.layer(t, self.memory if memory is None else memory)


def by_attribute(layer, memory):
    layer.memory = memory
    return layer


def by_a_dict(layer, memory):
    context = {"memory": memory}
    return lambda t: layer(t, **context)


WAYS = {
    "keyword": lambda layer, memory: functools.partial(layer, memory=memory),
    "closure": lambda layer, memory: lambda t: layer(t, memory),
    "attribute": by_attribute,
    "dict": by_a_dict,
}


def with_grad(layer, function, x):
    """A library that calls ``grad()``, and so would drop the encoder's gradient."""
    function.parameters = lambda: [weight for weight in layer.parameters() if weight.requires_grad]
    return bare(function, x)


@pytest.mark.parametrize("is_decoder_trained", [True, False])
@pytest.mark.parametrize("calls_grad", [True, False])
@pytest.mark.parametrize("way", WAYS)
def test_the_encoder_gets_its_gradient(way, calls_grad, is_decoder_trained):
    def program(ckpt):
        encoder, layers = mlp(), nn.ModuleList(Decoder() for _ in range(3))
        layers.requires_grad_(is_decoder_trained)
        for _ in range(2):
            memory, h = ckpt(encoder, torch.randn(5, 8)), torch.randn(6, 8)
            for layer in layers:
                function = WAYS[way](layer, memory)
                if calls_grad and ckpt is not plain:
                    h = with_grad(layer.layer, function, h)
                else:
                    h = ckpt(function, h)
            (loss_of(h) + memory.sum()).backward()
        return encoder, layers

    assert_same(program, offloading)


@pytest.mark.parametrize("is_input_trained", [True, False])
def test_an_argument_that_the_library_passes_on_with_its_graph(is_input_trained):
    def program(ckpt):
        encoder, block, h = mlp(), mlp(), leaf().requires_grad_(is_input_trained)
        memory = encoder(leaf())
        for _ in range(3):
            h = ckpt(lambda t, m, pair: block(t) * m + pair[0], h, memory, (memory.cos(),))
        loss_of(h).backward()
        return [weight.grad for weight in encoder.parameters()]

    torch.manual_seed(0)
    expected = program(plain)
    torch.manual_seed(0)
    torch.testing.assert_close(program(offloading), expected)


def test_many_uses_in_one_call():
    x, source = leaf(), leaf()
    gradients = []
    for ckpt in (plain, offloading):
        source.grad, memory = None, source.sin()
        ckpt(lambda t: sum((t * n * memory).tanh() for n in range(9)), x).sum().backward()
        gradients.append(source.grad)
    torch.testing.assert_close(*gradients)


def test_a_variable_that_moves_on_and_a_result_that_is_changed_in_place():
    def program(ckpt):
        block, x = mlp(), leaf()
        h, skip = x * 2, x.sin()
        for _ in range(3):
            new = ckpt(lambda t: block(t) * skip, h)
            h, skip = new.add_(1), new.cos()
        loss_of(h).backward()
        return block

    assert_same(program, offloading)


def test_nested_and_retained_with_a_hook_that_fires_once():
    def program(ckpt):
        encoder, first, second, seen = mlp(), mlp(), mlp(), []
        memory = encoder(leaf())
        memory.register_hook(seen.append)
        loss = loss_of(ckpt(lambda t: ckpt(lambda u: second(u) * memory, first(t)), leaf()))
        loss.backward(retain_graph=True)
        loss.backward()
        return encoder, first, second, seen

    assert_same(program, offloading)


def test_a_graph_of_the_last_step_that_is_only_logged():
    class Drifting(nn.Linear):
        last = None

        def forward(self, t):
            h = super().forward(t).sin()
            if self.last is not None:
                self.drift = (h - self.last).norm().item()
                with torch.no_grad():
                    mean = self.last.mean()
                h = h + mean + self.last.detach()
            return h

    def program(ckpt):
        block = Drifting(8, 8)
        for _ in range(3):
            loss_of(h := ckpt(block, leaf()).tanh()).backward()
            block.last = h
        return block

    assert_same(program, offloading)


class Statistic(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        ctx.mark_non_differentiable(mean := t.abs().mean())
        return mean


@pytest.mark.parametrize("cut", ["set_grad_enabled", "detach_", "item", "marked"])
def test_other_ways_to_read_the_last_steps_graph_without_a_gradient(cut):
    def statistic(last):
        if cut == "marked":
            return Statistic.apply(last)
        if cut == "set_grad_enabled":
            with torch.set_grad_enabled(False):
                return last.mean()
        return last.abs().mean().detach_() if cut == "detach_" else last.norm().item()

    def program(ckpt):
        block, last = mlp(), torch.ones(1)
        for _ in range(3):
            h = ckpt(lambda t: block(t) * statistic(last) * t.new_empty(8).uniform_(), leaf())
            loss_of(last := h.tanh()).backward()
        return block

    assert_same(program, offloading)


def test_a_nested_function_whose_forward_turns_gradients_off():
    def forward(ctx, block, x, *others):
        with torch.no_grad():
            return OffloadingCheckpoint.forward(ctx, block, x, *others)

    def program(ckpt):
        encoder, block, h = mlp(), mlp(), leaf()
        memory = encoder(leaf())
        for _ in range(2):
            h = ckpt(lambda t: ckpt(lambda u, m: block(u) * m, t, memory), h)
        loss_of(h).backward()
        return encoder, block

    assert_same(program, named("QuietCheckpoint", forward=forward).apply)


def test_a_prompt_that_is_a_view_of_a_parameter():
    def program(ckpt):
        block, prompts, h = mlp(), nn.Parameter(torch.randn(3, 8)), leaf()
        prompt = prompts[0].expand(6, 8)
        for _ in range(2):
            function = lambda t: block(t * prompt)  # noqa: E731
            h = function(h) if ckpt is plain else with_grad(block, function, h)
        loss_of(h).backward()
        return prompts.grad

    assert_same(program, bare)


@pytest.mark.parametrize("way", ["keyword", "closure"])
def test_a_layer_that_hands_its_bias_back(way):
    def backward(ctx, *gradients):
        x = ctx.copy.detach().requires_grad_()
        with torch.enable_grad():
            torch.autograd.backward(ctx.block(x), gradients)
        return None, x.grad

    def gradient(ckpt):
        source, h = x.detach().requires_grad_(), x
        bias = source.sin()
        for _ in range(3):
            h, bias = ckpt(WAYS[way](lambda t, memory: ((t * memory).tanh(), memory), bias), h)
        (h + bias).sum().backward()
        return source.grad

    x, library = leaf(), named("TwoResultsCheckpoint", backward=backward)
    torch.testing.assert_close(gradient(library.apply), gradient(plain))


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # dynamo reads it, and hides that.
@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_variable_that_goes_straight_to_a_function_or_to_compiled_code(is_compiled):
    def program(ckpt):
        encoder, block, h = mlp(), nn.Bilinear(8, 8, 8), leaf()
        if is_compiled:
            block.compile(backend="aot_eager")
        else:  # The hook sends the arguments through a Function, as FSDP does.
            block.register_full_backward_hook(lambda *_: None)
        memory = encoder(leaf())
        for _ in range(2):
            h = ckpt(lambda t: block(t, memory), h)
        loss_of(h).backward()
        return encoder

    assert_same(program, offloading)


def test_the_librarys_saved_tensors_are_freed_by_the_backward(no_gc):
    storages = Storages()

    def forward(ctx, block, x):
        ctx.block = block
        ctx.save_for_backward(storages.watch(x.clone()))
        return block(x), "text", x.argmax()

    def backward(ctx, gradient, *_):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.block(x).backward(gradient)
        return None, x.grad

    source, library = leaf(), named("SavingCheckpoint", forward=forward, backward=backward)
    memory = source.sin()
    output, text, index = library.apply(
        lambda t: t * memory, storages.watch(torch.ones(6, 8) * 2 + leaf() * 0)
    )
    assert text == "text" and not index.requires_grad and storages.alive() == 1
    output.sum().backward()
    assert storages.alive() == 0 and torch.equal(source.grad, 2 * source.cos())


def test_a_tensor_out_of_reach_is_loud():
    local = threading.local()
    local.memory = leaf().sin()
    loss = offloading(lambda t: t * local.memory, leaf()).sum()
    with pytest.warns(CheckpointWarning, match="reads a tensor that has a graph"):
        loss.backward()


def test_a_library_that_empties_its_argument_leaves_the_callers_tensor():
    def forward(ctx, block, x):
        output = OffloadingCheckpoint.forward(ctx, block, x)
        x.data = torch.empty(())
        return output

    def program(ckpt):
        block, h = mlp(), leaf() * 2
        loss_of(h + ckpt(block, h)).backward()
        return block, h

    library = named("EmptyingCheckpoint", forward=forward)
    assert outcome(program, library.apply) == outcome(program, plain)
