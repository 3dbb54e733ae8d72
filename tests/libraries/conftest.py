"""These tests need the ``test`` extra: the real libraries, unchanged, under the patch."""

import pytest


def pytest_collection_modifyitems(items):
    for item in items:
        if "libraries" in item.path.parts:
            # The libraries' own notices are not ours to fix. Ours stay errors.
            item.add_marker(pytest.mark.filterwarnings("ignore"))
            item.add_marker(pytest.mark.filterwarnings("error::safecheckpoint.CheckpointWarning"))
