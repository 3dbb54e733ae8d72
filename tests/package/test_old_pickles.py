"""What earlier releases pickled still loads. A pickle names each object by its module's path."""

import pickle
from operator import attrgetter

import pytest
import torch
from helpers import ROOT, assert_same, leaf, plain, recomputes

import safecheckpoint

HERE = ROOT / "tests" / "package"
# For each module of that release: the public names that it defined.
OLD_HOMES = {
    "_budget": ["budget"],
    "_checkpoint": ["CheckpointFunction", "checkpoint", "checkpoint_sequential"],
    "_errors": ["CheckpointError", "CheckpointWarning", "ReentrantDepthError"],
    "_patch": ["is_patched", "patch", "unpatch"],
    "_report": ["report", "Report"],
    "_state": ["is_recomputing"],
    "_torch": ["GraphExecGroup"],
    "reentrant._checkpoint": ["reentrant.checkpoint"],
    "reentrant._function": ["reentrant.Function"],
    "reentrant._limits": ["reentrant.limits"],
    "reentrant._requests": ["reentrant.backward", "reentrant.grad"],
}


def load(module, name):
    return pickle.loads(f"csafecheckpoint.{module}\n{name}\n.".encode())


@pytest.mark.parametrize(
    ("module", "name"), [(module, name) for module, names in OLD_HOMES.items() for name in names]
)
def test_a_public_name(module, name):
    assert load(module, name.rpartition(".")[2]) is attrgetter(name)(safecheckpoint)


def test_the_class_of_a_budget():
    """A budget itself holds a lock, and never could be pickled."""
    assert isinstance(safecheckpoint.budget(1), load("_budget", "Budget"))


@pytest.fixture
def model():
    """A Sequential(Linear(8, 8), BatchNorm1d(8)) that 0.1.0 saved whole with torch.save.

    Its attributes ``checkpoint`` and ``reentrant_checkpoint`` hold those functions. ``limits`` is
    ``limits(5)``, and ``report`` has counted one call.
    """
    return torch.load(HERE / "model_saved_by_0.1.0.pt", weights_only=False)


@pytest.mark.parametrize("attribute", ["checkpoint", "reentrant_checkpoint"])
def test_a_whole_model_trains(model, attribute):
    saved = pickle.dumps(model)

    def program(ckpt):
        net = pickle.loads(saved)
        ckpt(net, leaf()).sin().sum().backward()
        return net

    assert_same(program, getattr(model, attribute))


def test_the_objects_that_public_functions_returned(model):
    with model.limits, model.report:
        safecheckpoint.checkpoint(model, leaf()).sum().backward()
    assert [row["recomputed"] for row in model.report.rows] == [1, 1]
    assert "Sequential at" in str(model.report) and model.limits.max_depth == 5


def test_a_model_that_was_saved_after_apply():
    """Release 0.2.0 saved two blocks of Linear and BatchNorm, and a decorated Tanh after them.

    The attributes ``handle``, ``report`` and ``options`` hold what those calls returned.
    """

    def program(ckpt):
        net = torch.load(HERE / "model_saved_by_0.2.0.pt", weights_only=False)
        assert net.handle.names == ["0", "1"]
        assert [row["recomputed"] for row in net.report.rows] == [2, 1] and str(net.report)
        assert net.report.to_dict()["memory"] is None
        if ckpt is plain:
            net.handle.remove()
            net[2] = net[2].module
        with net.options:
            net(leaf()).sin().sum().backward()
        return net[:2]

    assert recomputes(assert_same(program)) == 3


def test_a_model_that_was_saved_with_a_deferred_head():
    """Release 0.3.0 saved an Embedding, two blocks and a head, after ``apply(head=True)``.

    The attribute ``handle`` holds what that call returned.
    """
    tokens, gradients, engines = torch.randint(64, (96,)), [], []
    for is_removed in (True, False):
        net = torch.load(HERE / "model_saved_by_0.3.0.pt", weights_only=False)
        if is_removed:
            net.handle.remove()
        with safecheckpoint.report() as seen:
            torch.nn.functional.cross_entropy(net(tokens), tokens).backward()
        gradients.append([weight.grad for weight in net.parameters()])
        engines.append({row["engine"]: row["recomputed"] for row in seen.rows})
    torch.testing.assert_close(*gradients)
    assert engines == [{}, {"safecheckpoint": 2, "a loss in tiles": 0}]
