"""fit leaves nothing on a module, keeps no model alive, and can be turned off."""

import copy
import gc
import inspect
import pickle
import threading
import weakref

import pytest
import torch
from fit.one_pass import Block, Model, assert_recomputed, compare, loss_of, tokens, train
from torch import nn

import safecheckpoint


def test_nothing_stays_on_the_modules():
    model = Model()
    before = [list(vars(module)) for module in model.modules()]
    with safecheckpoint.fit():
        train(model, lambda model: loss_of(model, 512))
        assert [list(vars(module)) for module in model.modules()] == before
        assert inspect.ismethod(model.blocks[0].forward)
        assert b"safecheckpoint" not in pickle.dumps(model)


def test_a_forward_of_another_librarys_stays():
    def program():
        model = Model()
        for block in model.blocks:
            block.forward = lambda x, inner=block.forward: 2 * inner(x)
        wrappers = [block.forward for block in model.blocks]
        return train(model), [block.forward for block in model.blocks] == wrappers

    assert_recomputed(program)


def clone_of(module):
    """As meta-learning libraries do."""
    clone = copy.copy(module)
    clone._parameters = {name: weight.clone() for name, weight in module._parameters.items()}
    clone._modules = {name: clone_of(child) for name, child in module._modules.items()}
    return clone


def test_maml():
    def loss(model):
        loss_of(model).backward()
        learner = clone_of(model)
        places = [(m._parameters, name) for m in learner.modules() for name in m._parameters]
        fast = [table[name] for table, name in places]
        gradients = torch.autograd.grad(loss_of(learner), fast, create_graph=True)
        for (table, name), gradient in zip(places, gradients, strict=True):
            table[name] = table[name] - 0.5 * gradient
        return loss_of(learner)

    outcome = compare(lambda: train(Model(), loss))
    assert outcome.recomputes >= 18 and outcome.said.count("--fit") == 1


def test_the_replicas_of_data_parallel_are_checkpointed():
    def replica_of(module):
        replica = module._replicate_for_data_parallel()
        replica._modules = {name: replica_of(child) for name, child in module._modules.items()}
        for name, weight in module._parameters.items():
            setattr(replica, name, weight.clone())
        return replica

    class Parallel(nn.Module):
        def __init__(self):
            super().__init__()
            self.module = Model()

        def forward(self, tokens):
            return replica_of(self.module)(tokens)

    assert_recomputed(lambda: train(Parallel()))


class Monitored(Block):
    def forward(self, x):
        out = super().forward(x)
        self.sharpness = out.softmax(-1).square().mean()
        return out


def with_hook_on_the_block():
    block = Block()
    block.register_forward_hook(lambda module, _, output: setattr(module, "features", output))
    return block


def with_hook_inside():
    block, features = Block(), []
    block.up.register_forward_hook(lambda *given: features.append(given[2].sin()))
    return block


@pytest.mark.parametrize("ends_in_a_forward", [True, False])
@pytest.mark.parametrize("block", [Monitored, with_hook_on_the_block, with_hook_inside])
def test_a_model_that_stores_a_graph_is_freed(block, ends_in_a_forward):
    with safecheckpoint.fit(), safecheckpoint.report() as seen:
        train(model := Model(block))
        if ends_in_a_forward:
            model(tokens())
        weight, model = weakref.ref(model.blocks[0].up.weight), None
        gc.collect()
        assert weight() is None and seen.rows[0]["recomputed"] == 6


def test_a_model_that_is_dropped_before_its_backward():
    def program():
        model = Model(Monitored)
        weights, loss = list(model.parameters()), loss_of(model) + model.blocks[0].sharpness
        del model
        gc.collect()
        loss.backward()
        return [weight.grad for weight in weights]

    assert_recomputed(program, times=2)


def test_threads_that_share_a_model():
    def program():
        model, batches, found = Model(), [tokens(300) for _ in range(2)], {}
        model(batches[0])

        def work(number):
            for _ in range(10):
                loss = model(batches[number]).logsumexp(-1).mean()
                found[number] = torch.autograd.grad(loss, list(model.parameters()))

        threads = [threading.Thread(target=work, args=(number,)) for number in range(2)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
        return found, any("forward" in vars(module) for module in model.modules())

    assert_recomputed(program, times=40)


# ---------------------------------------------------------------- on and off


def state_of_torch():
    return nn.Module.__call__, "data" in vars(nn.Parameter), safecheckpoint.is_patched()


def recomputes_of(model):
    with safecheckpoint.report() as seen:
        train(model, steps=1)
    return sum(row["recomputed"] for row in seen.rows)


def test_without_with_it_lasts_until_unpatch():
    before, model = state_of_torch(), Model()
    try:
        safecheckpoint.fit()
        safecheckpoint.fit()
        with safecheckpoint.fit(peak="100%"), safecheckpoint.patch():
            pass
        assert recomputes_of(model) == 2
    finally:
        safecheckpoint.unpatch()
    assert state_of_torch() == before and recomputes_of(model) == 0


def test_an_error_leaves_torch_and_the_modules_as_they_were():
    before, model = state_of_torch(), Model()
    model.blocks[0].register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError), safecheckpoint.fit():
        train(model)
    assert state_of_torch() == before and "forward" not in vars(model.blocks[0])


@pytest.mark.parametrize("options", [{"peak": "lots"}, {"peak": 0.9}, {"offload": "yes"}])
def test_bad_options_turn_nothing_on(options):
    before = state_of_torch()
    with pytest.raises((TypeError, ValueError), match=r"memory size|True or False"):
        safecheckpoint.fit(**options)
    assert state_of_torch() == before


def test_the_backward_may_come_after_the_with_block():
    gradients, before = [], state_of_torch()
    for is_fitted in (False, True):
        torch.manual_seed(0)
        model = Model()
        with safecheckpoint.fit() if is_fitted else torch.enable_grad():
            loss = loss_of(model, 512)  # Its MLPs are in tiles.
        loss.backward()
        gradients.append([weight.grad for weight in model.parameters()])
    torch.testing.assert_close(*gradients)
    assert state_of_torch() == before


def test_peak_spends_what_is_left():
    outcome = compare(lambda: train(Model(), steps=6), peak="100%")
    assert 2 <= outcome.recomputes < 12 and "--peak 100% is" in outcome.said


# ---------------------------------------------------------------- compiled models


dynamo_reads_gradients = pytest.mark.filterwarnings("ignore:The .grad attribute")


class Routed(Block):
    def forward(self, x):
        self.aux = self.balance(x)
        return super().forward(x)


def train_compiled(model, **options):
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", **options)
    return train(model, lambda _: loss_of(compiled) + sum(block.aux for block in model.blocks))


@pytest.mark.slow
@dynamo_reads_gradients
def test_a_compiled_block_with_a_side_effect_runs_outside_the_graph():
    assert compare(lambda: train_compiled(Model(Routed))).recomputes == 6


@pytest.mark.slow
def test_with_fullgraph_such_a_block_is_left_alone():
    outcome = compare(lambda: train_compiled(Model(Routed), fullgraph=True))
    assert "did not checkpoint 2 Routed, because torch.compile(fullgraph=True)" in outcome.said


@pytest.mark.slow
def test_the_call_is_not_made_again_after_a_hook():
    model = Model(Routed)
    model.register_forward_pre_hook(lambda *_: None)
    with safecheckpoint.fit():
        with pytest.raises(safecheckpoint.CheckpointError, match=r"(?s)--fit.*leave_alone"):
            train_compiled(model, fullgraph=True)
        list(map(safecheckpoint.leave_alone, model.blocks))
        train_compiled(model, fullgraph=True)


@pytest.mark.slow
@dynamo_reads_gradients
@pytest.mark.parametrize("way", ["in place", "wrapped"])
def test_blocks_that_are_compiled_one_by_one(way):
    def program():
        torch.compiler.reset()
        model = Model()
        for number, block in enumerate(model.blocks):
            if way == "in place":
                block.compile(backend="aot_eager")
            else:
                model.blocks[number] = torch.compile(block, backend="aot_eager")
        return train(model)

    said = compare(program).said
    assert ("gave 2 Block to torch.compile" if way == "in place" else "checkpointed 2") in said
