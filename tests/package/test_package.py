"""The package as users get it, and the rules of its layout."""

import ast
import graphlib
import re
import shutil
import subprocess

import pytest
from helpers import ROOT, python, run_code

SOURCES = sorted((ROOT / "safecheckpoint").rglob("*.py"))
# A module may import from its own layer and from those below it.
LAYERS = [
    # The last two only give old pickles the paths that they name.
    {"__init__", "__main__", "_budget", "_errors"},
    {"_cli"},
    {"_fit"},
    {"_verify", "_apply"},
    {"_tiles"},
    {"_patch"},
    {"reentrant", "_audit"},
    {"_checkpoint", "_compiled"},
    {"_route"},
    {"_region"},
    {"_call"},
    {"_check"},
    {"_saved"},
    {"_state"},
    {"_report", "_options"},
    {"_memory"},
    {"_base"},
    {"_torch"},
]
NOT_TORCHS = {
    "_current_frames",
    "_getframe",
    "_bit_generator",
    "_config",
    "_exit",
    "_replace",
    "_run_exitfuncs",
}
SCRIPT = """
import torch, safecheckpoint
from torch.utils.checkpoint import checkpoint
norm = torch.nn.BatchNorm1d(2)
checkpoint(norm, torch.randn(4, 2)).sum().backward()
print(int(norm.num_batches_tracked), safecheckpoint.__file__)
"""


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_works_outside_the_checkout(source, tmp_path):
    copy, site = tmp_path / "copy", tmp_path / "site"
    for name in ("safecheckpoint", "repro"):
        shutil.copytree(ROOT / name, copy / name)
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, copy)
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")
    if source == "wheel":
        python("-m", "pip", "wheel", *offline, "-w", tmp_path, copy)
        (what,) = tmp_path.glob("*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "copy"]):
            subprocess.run(["git", *command], cwd=copy, check=True, capture_output=True)
        what = f"git+{copy.as_uri()}"
    python("-m", "pip", "install", *offline, "--target", site, what)
    shutil.rmtree(copy)
    installed = {path.relative_to(site) for path in (site / "safecheckpoint").rglob("*.py")}
    assert installed >= {path.relative_to(ROOT) for path in SOURCES}
    assert (site / "safecheckpoint" / "py.typed").exists() and not (site / "repro").exists()

    def command(*arguments, check=True):
        options = {"cwd": tmp_path, "env": {"PYTHONPATH": str(site)}, "timeout": 900}
        return python(site / "bin" / "safecheckpoint", *arguments, check=check, **options)

    (tmp_path / "step.py").write_text(SCRIPT)
    assert command("run", "step.py").stdout == f"1 {site / 'safecheckpoint' / '__init__.py'}\n"
    if source == "wheel":
        scripts = {path.name: path for path in (site / "safecheckpoint" / "_repro").glob("*.py")}
        assert scripts.keys() == {path.name for path in (ROOT / "repro").glob("*.py")}
        for name in scripts.keys() - {"parity.py", "priority.py"}:  # test_repro.py runs the rest.
            scripts[name].unlink()
        assert re.search(r"batch_norm on cpu +ok.*priority +ok", command("selftest").stdout, re.S)
    else:
        assert command("verify", "step.py", check=False).returncode == 1


def test_importing_the_package_does_not_import_torch():
    assert run_code("import sys, safecheckpoint; print('torch' in sys.modules)") == "False"


def layer_of(name):
    (index,) = [index for index, layer in enumerate(LAYERS) if name in layer]
    return index


def imported_by(path):
    """The names of the package's top-level modules that a file imports."""
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else ()
            module = (*start, *filter(None, (node.module or "").split(".")))
            for alias in node.names:
                first, second, *_ = *module, alias.name
                if first == "safecheckpoint" and second != "__version__":
                    yield second


def test_imports_run_down_the_layers():
    upwards = []
    for path in SOURCES:
        own = path.relative_to(ROOT).parts[1].removesuffix(".py")
        upwards += [(path, name) for name in imported_by(path) if layer_of(name) < layer_of(own)]
    assert not upwards


def files_imported_by(path):
    """Also those that it imports only for their types, or inside a function."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                found = [module / alias.name, module]
                files = [f for m in found for f in (m.with_suffix(".py"), m / "__init__.py")]
                yield next(file for file in files if file.exists())


def test_no_file_is_in_an_import_circle():
    # The package's own __init__ loads the public names on first use, and gives the version.
    top = ROOT / "safecheckpoint" / "__init__.py"
    imports = {path: set(files_imported_by(path)) - {top, path} for path in SOURCES}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(SOURCES)


def test_private_torch_names_live_in_one_package():
    """No private attribute is read elsewhere, but for our own and a few that are not torch's."""
    trees = {path: ast.parse(path.read_text()) for path in SOURCES if "_torch" not in path.parts}
    nodes = [node for tree in trees.values() for node in ast.walk(tree)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    fields = [node.target for node in nodes if isinstance(node, ast.AnnAssign)]
    ours |= {target.id for target in fields if isinstance(target, ast.Name)}
    private = {node.attr for node in attributes if re.match(r"_[^_]", node.attr)}
    assert private - ours <= NOT_TORCHS
    imports = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    assert not [name for name in imports if name.startswith("torch") and "._" in name]


@pytest.mark.slow
def test_the_recurrence_example():
    lines = python(ROOT / "examples" / "long_recurrence.py", "--steps=3000").stdout.splitlines()
    megabytes = {line[:22].strip(): float(line[22:].split()[0]) for line in lines[2:]}
    assert "those of plain autograd" in lines[0] and len(megabytes) == 4
    assert megabytes["reentrant.checkpoint"] < megabytes["no checkpointing"] / 4


@pytest.mark.slow
def test_the_benchmarks_run():
    """With no rounds nothing is timed. The short form of .ci/accelerator times a table."""
    options = ("--only=budget", "--rounds=0", "--device=cpu", "--width=64", "--no-partitioner")
    lines = python("-m", "benchmarks", *options, timeout=600).stdout.splitlines()
    for stack in ("Llama", "GPT"):
        rows = [line.split("|") for line in lines if f"{stack} | budget at" in line]
        peaks, repeated = ([int(row[column].strip(" %")) for row in rows] for column in (3, 4))
        assert len(peaks) == 7 and peaks == sorted(peaks) and peaks[-1] > 3 * peaks[0]
        assert repeated == sorted(repeated, reverse=True) and repeated[0] > 70 > repeated[-1] == 0
