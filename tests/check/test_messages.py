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
    message = error_of(
        lambda t: (t * settings["optimiser"]["gain"] * steady[0]).sin(),
        lambda: settings["optimiser"].update(gain=2.0),
    )
    assert "the dict 'settings' in its closure changed" in message
    assert (
        "steady" not in message
        and message.index("settings") < message.index("may read")
        and "as an argument" in message
    )


def test_an_object_in_the_closure_is_named_only_for_what_the_code_reads():
    config, trainer = types.SimpleNamespace(gain=1.0), types.SimpleNamespace(shift=0.0, step=0)

    def change():
        config.gain, trainer.step = 2.0, 1

    message = error_of(lambda t: (t * config.gain + trainer.shift).sin(), change)
    assert "SimpleNamespace 'config'" in message and "trainer" not in message


def test_a_global_is_named(monkeypatch):
    message = error_of(
        lambda t: (t * SCHEDULE["gain"]).sin(), lambda: monkeypatch.setitem(SCHEDULE, "gain", 3.0)
    )
    assert "the dict 'SCHEDULE' among its globals" in message


def test_a_list_that_the_function_uses_up_is_named():
    gains = [2.0, 3.0, 4.0]
    assert "the list 'gains'" in error_of(lambda t: (t * gains.pop()).sin(), int)


def test_an_argument_is_not_to_be_passed_as_an_argument():
    message = error_of(lambda t, gains: (t * next(gains)).sin(), int, itertools.count(1))
    assert "guess" in message and "iterator" in message and "as an argument" not in message


def test_a_difference_as_small_as_rounding_names_it_too():
    settings = {"gain": 1.0}
    loss = checkpoint(lambda t: (t * settings["gain"]).sin(), leaf(dtype=torch.bfloat16)).sum()
    settings["gain"] = 1.01
    with pytest.warns(CheckpointWarning, match="as small as rounding.*the dict 'settings'"):
        loss.backward()
