"""The README and the docs, run as they are written."""

import re
import shutil

import pytest
from helpers import ROOT, python

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]

# Runs each snippet at the top level of a script, with the names that the text takes for granted.
RUNNER = """
import sys, types, warnings
import torch
from torch import nn
import safecheckpoint
from safecheckpoint import *

class Layer(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.Tanh())

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = nn.Module()
        self.model.layers = nn.ModuleList(Layer() for _ in range(3))

    def forward(self, t):
        for layer in self.model.layers:
            t = layer(t)
        return t.square().mean()

def given():
    model, x = Model(), torch.randn(4, 8, requires_grad=True)
    layers = list(model.model.layers)
    return dict(
        model=model, layers=layers, layer=layers[0], block=layers[0], function=layers[0],
        fn=layers[0], x=x, h=x, batch=x, batches=[x] * 3, loader=[x] * 3, args=(x,), kwargs={},
        loss=x.sum(), train=lambda: checkpoint(model, x).backward(),
        train_step=lambda batch: checkpoint(model, batch).backward(),
        language_model=nn.Sequential(
            nn.Embedding(32, 8), nn.Sequential(Layer(), Layer()), nn.Linear(8, 32)
        ),
        tokens=torch.randint(32, (4, 16)),
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
    )

warnings.simplefilter("error", CheckpointWarning)
for name, snippet in zip(sys.argv[1::2], sys.argv[2::2]):
    exec(compile(snippet, name, "exec"), {**globals(), **given()})
    unpatch()
    print("ran", name)
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
def test_every_python_snippet_runs():
    """The README's first one used to raise at the top level of a script."""
    snippets = {
        f"{page.name}, snippet {number}": snippet
        for page in PAGES
        for number, snippet in enumerate(blocks(page, "python"), 1)
    }
    printed = python("-c", RUNNER, *(text for pair in snippets.items() for text in pair)).stdout
    assert len(snippets) > 10
    assert re.findall(r"^ran (.*)", printed, re.MULTILINE) == list(snippets)


@pytest.mark.slow
def test_the_readme_shows_what_verify_prints(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")  # One folder allows one verify.
    block = blocks(ROOT / "README.md", "console")[0]
    command, shown = block.split("\n", 1)
    done = python("-m", *command.removeprefix("$ ").split(), cwd=tmp_path, check=False, timeout=600)
    assert done.returncode == 1, done.stderr
    # The percentages are estimates, and depend on the release of torch.
    assert re.sub(r"[\d.]+%", "", done.stdout).strip() == re.sub(r"[\d.]+%", "", shown).strip()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{path}#{anchor}"
