"""These tests need the ``test`` extra: the real libraries, unchanged, under the patch."""

import importlib.util
import os

import pytest


def pytest_collection_modifyitems(items):
    for item in items:
        if "libraries" in item.path.parts:
            # The libraries' own notices are not ours to fix. Ours stay errors.
            item.add_marker(pytest.mark.filterwarnings("ignore"))
            item.add_marker(pytest.mark.filterwarnings("error::safecheckpoint.CheckpointWarning"))


def pytest_runtest_setup(item):
    """A test is skipped without the package that it ``needs``, but in CI that is a failure."""
    for marker in item.iter_markers("needs"):
        for package in marker.args:
            if importlib.util.find_spec(package) is None:
                give_up = pytest.fail if os.environ.get("REQUIRE_ALL_PACKAGES") else pytest.skip
                give_up(f"{package} is not installed; .ci/run shows how to install it")
