import pytest
import torch._dynamo
from compiling import torchs

import safecheckpoint


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "compiled":
            # The compiler warns about its own internals, differently in each release.
            item.add_marker(pytest.mark.filterwarnings("ignore::UserWarning:torch"))


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


@pytest.fixture(params=["imported", "patched"])
def ours(request):
    """Each of the two ways to reach safecheckpoint."""
    if request.param == "imported":
        return safecheckpoint.checkpoint
    request.getfixturevalue("patched")
    return torchs
