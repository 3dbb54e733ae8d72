"""Rules 4, 5 and 7: writes that look like those of a program that is written for two passes."""

import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same, in_backward, leaf, loss_of, outcome, plain, stock
from torch import nn

from safecheckpoint import budget, checkpoint, reentrant


def program_of(body, state, before=None, between=None, calls=1):
    """Six steps of a layer whose input goes through ``body``. ``state`` makes its attributes."""

    class Layer(nn.Linear):
        def forward(self, t):
            return super().forward(body(self, t)).tanh()

    def program(ckpt):
        layer, attributes, history = Layer(8, 8), state(), []
        for name, value in attributes.items():
            setattr(layer, name, value)
        for step in range(6):
            if before:
                before(layer, step)
            loss = sum(loss_of(ckpt(layer, leaf())) for _ in range(calls))
            if between:
                between(layer, step)
            loss.backward()
            layer.bias.data += 0.1
            history.append([repr(getattr(layer, name)) for name in attributes])
        return history, layer

    return program


def assert_as_on_torch(program, ckpt=checkpoint):
    assert outcome(program, ckpt) == outcome(program, stock)


# ---------------------------------------------------------------- written for one pass


def test_a_list_that_is_emptied_when_it_is_full():
    def body(layer, t):
        layer.window.append(float(t.detach().max()))
        if len(layer.window) == 3:
            layer.window.clear()
        return t

    assert_same(program_of(body, lambda: {"window": []}))


def test_an_index_into_a_ring_of_two():
    def body(layer, t):
        layer.ring[layer.index], layer.index = t.detach().max(), 1 - layer.index
        return t

    assert_same(program_of(body, lambda: {"ring": torch.zeros(2), "index": 0}))


def test_a_cast_in_the_first_call_is_no_sign_of_streamed_weights():
    def body(layer, t):
        layer.log.append("called")
        return layer.inner.double()(t.double()).float()

    assert_same(program_of(body, lambda: {"inner": nn.Linear(8, 8), "log": []}))


def test_a_cache_that_the_loop_has_dropped_stays_dropped():
    def body(layer, t):
        layer.cache = layer.cache or (layer.bias.detach().clone(),)
        return t * layer.cache[0]

    def drop(layer, _step):
        layer.cache = None

    assert_same(program_of(body, lambda: {"cache": None}, between=drop, calls=2))


def test_a_request_for_the_next_forward_is_not_used_up():
    def body(layer, t):
        if layer.must_restart:
            layer.must_restart, layer.total = False, 0.0
        layer.total += 1
        return t

    def request(layer, step):
        layer.must_restart = step % 2 == 1

    assert_same(program_of(body, lambda: {"must_restart": False, "total": 0.0}, between=request))


@pytest.mark.parametrize("make", [lambda: np.zeros(3, "uint16"), lambda: np.zeros(3)[::-1]])
def test_an_array_that_torch_cannot_view_as_it_is(make):
    def body(layer, t):
        layer.counts[0] += 1
        return t

    assert_same(program_of(body, lambda: {"counts": make()}))


# ---------------------------------------------------------------- written for two


def replaying(is_on):
    return lambda layer, _step: setattr(layer, "is_replaying", is_on)


def test_a_tape_that_is_read_behind_a_flag():
    def body(layer, t):
        if layer.is_replaying:
            layer.cursor += 1
            return t * layer.tape[layer.cursor - 1]
        layer.tape.append(float(t.detach().max()))
        return t * layer.tape[-1]

    state = lambda: {"tape": [], "cursor": 0}  # noqa: E731
    assert_as_on_torch(program_of(body, state, replaying(False), replaying(True)))


def test_an_exact_attempt_that_has_used_up_an_iterator_is_not_repeated():
    def program(ckpt):
        reader = iter(tape := [])

        def body(layer, t):
            if in_backward():
                layer.replays += 1
                return t * next(reader)
            tape.append(float(t.detach().max()))
            return t * tape[-1]

        return program_of(body, lambda: {"replays": 0}, replaying(False), replaying(True))(ckpt)

    assert_as_on_torch(program)


@pytest.mark.parametrize("start", [0, torch.tensor(0)], ids=["number", "tensor"])
def test_a_depth_that_the_recompute_counts_down(start):
    def body(layer, t):
        layer.depth = layer.depth + (-1 if in_backward() else 1)
        return t

    assert_as_on_torch(program_of(body, lambda: {"depth": start}, calls=2))


def test_a_recompute_that_counts_itself_leaves_no_feature_behind():
    def program(ckpt):
        features = []

        def body(layer, t):
            layer.replays += in_backward()
            return t

        def hook(layer, step):
            if not step:
                layer.register_forward_hook(lambda *call: features.append(call[2].detach()))

        return program_of(body, lambda: {"replays": 0}, hook)(ckpt), features

    assert_as_on_torch(program)


def test_the_executor_sees_a_flag_in_the_closure_as_it_is_today():
    trainer = types.SimpleNamespace(is_replaying=False)

    def body(layer, t):
        if not trainer.is_replaying:
            layer.stash.append(float(t.detach().max()))
        return t * (layer.stash.pop() if trainer.is_replaying else layer.stash[-1])

    def switch(is_on):
        return lambda *_: setattr(trainer, "is_replaying", is_on)

    program = program_of(body, lambda: {"stash": []}, switch(False), switch(True))
    assert_as_on_torch(program, reentrant.checkpoint)


@pytest.mark.parametrize("through", [lambda slot: slot.data, lambda slot: slot])
def test_weights_through_one_slot_under_budget_zero(through):
    """The released slot no longer showed its memory, so the load was undone in silence."""

    def program(ckpt):
        parked, slot = torch.randn(3, 8, 8), torch.zeros(8, 8)

        def layer(t, index):
            through(slot).copy_(parked[index])
            return F.linear(t.sin(), parked[index] if ckpt is plain else slot).sin()

        h = x = leaf()
        with budget(0):
            for index in range(3):
                h = ckpt(layer, h, index)
        loss_of(h).backward()
        return x.grad

    assert_same(program)
