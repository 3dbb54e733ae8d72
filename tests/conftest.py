import gc

import pytest
import torch

import safecheckpoint
from safecheckpoint._base import errors as _errors

pytest.register_assert_rewrite("helpers")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def isolated():
    """Each test starts seeded and unwarned, and must leave torch as it found it."""
    from helpers import ambient_state, forget_sites, seed

    seed()
    forget_sites()
    _errors._warned.clear()
    before = ambient_state()
    yield
    assert ambient_state() == before


@pytest.fixture
def patched():
    with safecheckpoint.patch():
        yield


@pytest.fixture
def no_gc():
    gc.collect()
    gc.disable()
    yield
    gc.enable()
