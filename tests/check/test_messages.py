"""A message names what was seen to change, and guesses only if nothing was."""

import itertools
import types

import pytest
import torch
from helpers import leaf

from safecheckpoint import CheckpointError, CheckpointWarning, checkpoint

SCHEDULE = {"gain": 1.0}


def error_of(function, change, *args):
    loss = checkpoint(function, leaf(), *args).sum()
    change()
    with pytest.raises(CheckpointError) as raised:
        loss.backward()
    return str(raised.value)


def test_a_dict_in_the_closure_is_named():
    settings, steady = {"optimiser": {"gain": 1.0}}, [1.0]

    def block(t):
        settings["optimiser"]["gain"] += 1
        return (t * settings["optimiser"]["gain"] * steady[0]).sin()

    message = error_of(block, int)
    assert "the dict 'settings' in its closure changed" in message
    assert (
        "steady" not in message
        and message.index("settings") < message.index("may read")
        and "as an argument" in message
    )


def test_an_object_in_the_closure_is_named_only_for_what_the_code_writes():
    config, trainer = types.SimpleNamespace(gain=1.0), types.SimpleNamespace(shift=0.0, step=0)

    def block(t):
        config.gain += 1
        return (t * config.gain + trainer.shift).sin()

    message = error_of(block, lambda: setattr(trainer, "step", 1))
    assert "SimpleNamespace.gain" in message and ".step" not in message


def test_a_global_is_named(monkeypatch):
    monkeypatch.setitem(SCHEDULE, "gain", 1.0)

    def block(t):
        SCHEDULE["gain"] += 1
        return (t * SCHEDULE["gain"]).sin()

    assert "the dict 'SCHEDULE' among its globals" in error_of(block, int)


def test_a_list_that_the_function_uses_up_is_named():
    gains = [2.0, 3.0, 4.0]
    assert "the list 'gains'" in error_of(lambda t: (t * gains.pop()).sin(), int)


def test_an_argument_is_not_to_be_passed_as_an_argument():
    message = error_of(lambda t, gains: (t * next(gains)).sin(), int, itertools.count(1))
    assert "guess" in message and "iterator" in message and "as an argument" not in message


def test_a_difference_as_small_as_rounding_names_it_too():
    settings = {"gain": 1.0}

    def block(t):
        settings["gain"] += 0.01
        return (t * settings["gain"]).sin()

    loss = checkpoint(block, leaf(dtype=torch.bfloat16)).sum()
    with pytest.warns(CheckpointWarning, match="as small as rounding.*the dict 'settings'"):
        loss.backward()
