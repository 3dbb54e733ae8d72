import gc
import importlib.util
import os

import pytest
import torch

import safecheckpoint
from safecheckpoint._base import errors as _errors

pytest.register_assert_rewrite("helpers")
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    """A test is skipped without the package that it ``needs``, but in CI that is a failure."""
    for marker in item.iter_markers("needs"):
        for package in marker.args:
            if importlib.util.find_spec(package) is None:
                give_up = pytest.fail if os.environ.get("REQUIRE_ALL_PACKAGES") else pytest.skip
                give_up(f"{package} is not installed; .ci/run shows how to install it")


@pytest.fixture(autouse=True)
def isolated():
    """Each test starts seeded and unwarned, and must leave torch as it found it."""
    from helpers import ambient_state, forget_sites, seed

    # The collector would otherwise walk all of torch and transformers, for half a second, each time
    # that a test, the report or verify calls it.
    gc.collect()
    gc.freeze()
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
