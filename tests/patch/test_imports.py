"""An adapter waits for its library, and never imports it. The library here is a stand-in."""

import importlib
import importlib.util
import sys
import types

import pytest
from helpers import run_code

from safecheckpoint import CheckpointWarning, patch, unpatch
from safecheckpoint._patch import switch
from safecheckpoint._patch.edits import redirect, unlike_expected

NAME = "some_library"


@pytest.fixture
def source(tmp_path, monkeypatch):
    adapter = types.SimpleNamespace(
        TARGET=NAME,
        surprises=lambda: unlike_expected(sys.modules[NAME], "run", set()),
        install=lambda undo: redirect(undo, sys.modules[NAME].run, lambda _original: "ours"),
    )
    monkeypatch.setattr(switch, "ON_IMPORT", (adapter,))
    monkeypatch.syspath_prepend(tmp_path)
    path = tmp_path / f"{NAME}.py"
    path.write_text("def run(): return 'theirs'")
    yield path
    unpatch()
    sys.modules.pop(NAME, None)


@pytest.mark.parametrize("is_imported_first", [True, False])
def test_it_acts_in_either_order_and_is_undone(source, is_imported_first):
    finders = list(sys.meta_path)
    if is_imported_first:
        importlib.import_module(NAME)
    with patch():
        importlib.util.find_spec(NAME)  # Only looking for it must not use up the adapter.
        assert (NAME in sys.modules) == is_imported_first
        library = importlib.import_module(NAME)
        assert library.run() == "ours"
    assert library.run() == "theirs" and sys.meta_path == finders
    assert type(library.__loader__).__name__ == "SourceFileLoader"


def test_an_import_after_unpatch_is_left_alone(source):
    patch()
    unpatch()
    assert importlib.import_module(NAME).run() == "theirs"


def test_an_unknown_release_is_a_warning_and_still_imports(source):
    source.write_text("def run(offload=False): return 'theirs'")
    with patch(), pytest.warns(CheckpointWarning, match=r"new parameters \(offload\)"):
        assert importlib.import_module(NAME).run() == "theirs"


@pytest.mark.slow
def test_the_patch_imports_no_library_and_reaches_a_compiler_imported_later():
    output = run_code("""
        import sys, torch, safecheckpoint
        from torch.utils.checkpoint import checkpoint
        safecheckpoint.patch()
        x = torch.ones(2, requires_grad=True)
        checkpoint(torch.sin, x).sum().backward()
        print([name for name in ("torch._dynamo", "deepspeed", "fairscale") if name in sys.modules])
        with safecheckpoint.report() as seen:
            torch.compile(lambda t: checkpoint(torch.sin, t), backend="aot_eager")(x)
        print(seen.rows[0]["engine"])
    """)
    assert output.splitlines() == ["[]", "the compiler"]
