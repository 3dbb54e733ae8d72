"""The package as users get it, and the rules of its layout."""

import ast
import re
import shutil
import subprocess

import pytest
from helpers import ROOT, python

SOURCES = sorted((ROOT / "safecheckpoint").rglob("*.py"))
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
    shutil.copytree(ROOT / "safecheckpoint", copy / "safecheckpoint")
    for name in ("pyproject.toml", "README.md"):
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
    (tmp_path / "step.py").write_text(SCRIPT)
    done = python(
        "-m", "safecheckpoint", "run", "step.py", cwd=tmp_path, env={"PYTHONPATH": str(site)}
    )
    assert done.stdout.strip() == f"1 {site / 'safecheckpoint' / '__init__.py'}"
    assert (site / "safecheckpoint" / "py.typed").exists()


def test_private_torch_names_live_in_one_module():
    """No private attribute is read elsewhere, but for our own and two of other libraries'."""
    trees = {path: ast.parse(path.read_text()) for path in SOURCES if "_torch" not in path.parts}
    nodes = [node for tree in trees.values() for node in ast.walk(tree)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    private = {node.attr for node in attributes if re.match(r"_[^_]", node.attr)}
    assert private - ours == {"_getframe", "_bit_generator"}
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
    options = ("--only=budget", "--rounds=1", "--device=cpu")
    lines = python("-m", "benchmarks", *options, timeout=600).stdout.splitlines()
    peaks = [float(line.split("|")[4].split()[0]) for line in lines if "budget at" in line]
    assert len(peaks) == 5 and peaks == sorted(peaks) and peaks[-1] > 3 * peaks[0]
