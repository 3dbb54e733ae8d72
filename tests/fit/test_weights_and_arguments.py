"""Under fit, a program may write its weights and a block's arguments as it could before."""

import pytest
import torch
from fit.one_pass import WIDTH, Block, Model, assert_recomputed, compare, loss_of, train
from torch import nn
from torch.nn import functional


@pytest.mark.parametrize("rows", [4, 2**14])
@pytest.mark.parametrize("is_trained", [True, False])
def test_a_weight_that_its_forward_nudges_through_data(rows, is_trained):
    class Nudged(Block):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.zeros(rows, WIDTH), is_trained)

        def forward(self, x):
            out = super().forward(x + self.table[3])
            self.table.data[3] += 0.1 * x.detach().mean((0, 1))
            return out.tanh()

    outcome = compare(lambda: train(Model(Nudged)))
    # Only the call that first shows the write has no copy.
    assert outcome.recomputes == 5 and "Nudged.table in place" in outcome.said


@pytest.mark.parametrize("is_array", [True, False])
def test_a_few_rows_of_a_large_bank_that_no_version_shows(is_array):
    class Bank(Block):
        def __init__(self):
            super().__init__()
            bank = torch.zeros(2**16, WIDTH)
            self.bank = bank.numpy() if is_array else bank

        def forward(self, x):
            (self.bank if is_array else self.bank.data)[7] += 1
            return super().forward(x)

    def program():
        return train(model := Model(Bank)), [block.bank for block in model.blocks]

    assert "it changed Bank.bank in place" in compare(program).said


def test_a_weight_that_is_too_large_to_copy():
    class Bank(Block):
        def __init__(self):
            super().__init__()
            self.bank = nn.Parameter(torch.zeros(2**16, WIDTH))

        def forward(self, x):
            self.bank.data[7] += 1
            return super().forward(x + self.bank[7])

    outcome = compare(lambda: train(Model(Bank)))
    assert outcome.recomputes == 0 and "would cost more than the activations" in outcome.said


@pytest.mark.parametrize("way", ["assigned", "copied", "in place"])
@pytest.mark.parametrize("is_saved_itself", [True, False])
def test_a_weight_that_is_swapped_for_its_forward(way, is_saved_itself):
    class Quantised(nn.Linear):
        def forward(self, x):
            latent = self.weight.data if way == "assigned" else self.weight.data.clone()
            put = self.weight.data.copy_ if way == "in place" else self.assign
            put(latent.sign() * 0.1)
            if is_saved_itself:
                out = (x[..., None, :] * self.weight).sum(-1)
            else:
                out = functional.linear(x, self.weight)
            put(latent)
            return out

        def assign(self, data):
            self.weight.data = data

    def block():
        made = Block()
        made.down = Quantised(16, WIDTH, bias=False)
        return made

    assert compare(lambda: train(Model(block))).recomputes >= 5


@pytest.mark.parametrize("on", ["the block", "its layers"])
def test_hooks_that_load_frozen_weights_for_the_forward(on):
    def program():
        model = Model()
        for block in model.blocks.requires_grad_(False):
            for module in [block] if on == "the block" else [block.up, block.down]:
                layers = [each for each in module.modules() if isinstance(each, nn.Linear)]
                parked = {p: p.data for layer in layers for p in layer.parameters()}

                def load(*_, parked=parked):
                    for weight, data in parked.items():
                        weight.data = data.clone()

                def evict(*_, parked=parked):
                    for weight in parked:
                        weight.data = torch.empty(0)

                module.register_forward_pre_hook(load)
                module.register_forward_hook(evict)
                evict()
        return train(model)[0], model.embed.weight

    assert_recomputed(program)


def test_weights_that_are_given_other_memory_before_the_backward():
    def loss(model):
        latent = {block.up.weight: block.up.weight.data for block in model.blocks}
        for weight, data in latent.items():
            weight.data = data.sign()
        value = loss_of(model)
        for weight, data in latent.items():
            weight.data = data
        return value

    assert_recomputed(lambda: train(Model(), loss))


def test_hand_written_spectral_norm_with_two_forwards():
    class Normed(nn.Module):
        def __init__(self):
            super().__init__()
            self.w = nn.Parameter(torch.randn(8, 8))
            self.u, self.v = (nn.Parameter(torch.randn(8), requires_grad=False) for _ in range(2))

        def forward(self, x):
            self.v.data = functional.normalize(self.w.data.T @ self.u.data, dim=0)
            self.u.data = functional.normalize(self.w.data @ self.v.data, dim=0)
            return functional.linear(x, self.w / self.u.dot(self.w.mv(self.v))).tanh()

    def loss(critic):
        return critic(torch.randn(4, 8)).mean() - critic(torch.randn(4, 8)).mean()

    def program():
        return [train(nn.Sequential(Normed(), Normed()), loss) for _ in range(40)]

    # Many runs, so that a new vector gets the identity of a freed activation in one of them.
    assert compare(program).recomputes == 12 * 40 - 1


def test_functional_call():
    def loss(model):
        doubled = {name: 2 * weight for name, weight in model.named_parameters()}
        return loss_of(lambda tokens: torch.func.functional_call(model, doubled, (tokens,)))

    assert_recomputed(lambda: train(Model(), loss))


class Branch(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, shift):
        return self.linear((x + shift).relu())


@pytest.mark.parametrize("is_by_keyword", [True, False])
@pytest.mark.parametrize("is_stem_trained", [True, False])
def test_a_caller_that_adds_to_the_arguments_in_place(is_by_keyword, is_stem_trained):
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Linear(WIDTH, WIDTH).requires_grad_(is_stem_trained)
            self.blocks = nn.ModuleList([Branch(), Branch()])

        def forward(self, x):
            x, shift = self.stem(x).transpose(0, 1), torch.zeros(WIDTH)
            for block in self.blocks:
                x += block(x=x, shift=shift) if is_by_keyword else block(x, shift)
                shift += 1
            return x.square().mean()

    assert_recomputed(lambda: train(Residual(), lambda net: net(torch.randn(3, 4, WIDTH))))


def test_a_block_that_changes_its_input_is_left_alone():
    def block():
        return nn.Sequential(nn.ReLU(inplace=True), nn.Linear(WIDTH, 16), nn.Linear(16, WIDTH))

    outcome = compare(lambda: train(Model(block)))
    assert outcome.recomputes == 0 and "changed an input in place" in outcome.said
