"""safecheckpoint verify --fit compares a program under --fit with the program alone."""

import json

import pytest
from helpers import python

from safecheckpoint._tiles import LOGITS, MLP
from safecheckpoint._verify.records import TILED

PROGRAM = """
    import itertools, torch
    from torch import nn
    from torch.utils.checkpoint import checkpoint

    count_a_call = itertools.count().__next__  # like the counter of a C extension

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout())

        def forward(self, x):
            count_a_call()
            return x + self.body(x)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(4096, 16), nn.Linear(16, 4096)
            self.blocks = nn.ModuleList(Block() for _ in range(3))

        def forward(self, tokens):
            h = self.embed(tokens)
            for block in self.blocks:
                h = {call}
            return self.head(h)

    model = Model()
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        tokens = torch.randint(4096, (2048,))
        loss = nn.functional.cross_entropy(model(tokens), tokens.roll(1))
        optimizer.zero_grad()
        (loss * {scale}).backward()
        optimizer.step()
"""


@pytest.fixture
def verify(write, tmp_path):
    def verify(program=PROGRAM, call="block(h)", scale="1"):
        script = write("train.py", program.format(call=call, scale=scale))
        words = "verify", "--fit", "--steps", "2", "--json", "verdict.json", script
        done = python("-m", "safecheckpoint", *words, cwd=tmp_path, check=False, timeout=600)
        data = json.loads((tmp_path / "verdict.json").read_text())
        assert data["exit_code"] == done.returncode and data["summary"] in done.stdout
        return data

    return verify


def test_the_names_of_the_tiles_are_the_reports():
    assert (LOGITS.tiled, MLP.tiled) == TILED


@pytest.mark.slow
def test_blocks_and_tiles_that_change_nothing(verify):
    verdict = verify()
    assert verdict["verdict"] == "same" and "over 2 steps" in verdict["summary"], verdict
    assert [site.split()[0] for site in verdict["call_sites"]] == ["Linear", "Block"]
    assert "tiles add in another order" in verdict["notes"][0]


@pytest.mark.slow
def test_a_side_effect_out_of_reach_that_is_too_slight_to_show_beside_the_tiles(verify):
    verdict = verify(scale="(1 + count_a_call() / 40)")
    assert verdict["verdict"] == "ours_differs" and "leave_alone" in verdict["advice"], verdict
    assert {each["moment"] for each in verdict["differences"]} == {"step 2"}
    assert verdict["call_sites"][0].startswith("Block at train.py")


@pytest.mark.slow
def test_a_program_whose_own_checkpoint_is_wrong(verify):
    verdict = verify(call="checkpoint(block, h, use_reentrant=False)")
    assert verdict["verdict"] == "torch_differs" and "run --fit" in verdict["advice"], verdict
    assert {each["kind"] for each in verdict["differences"]} == {"buffer"}


@pytest.mark.slow
def test_a_program_that_it_does_nothing_to(verify):
    verdict = verify(
        "import torch; net = torch.nn.Linear(2, 2); net(torch.ones(2)).sum().backward()"
    )
    assert verdict["verdict"] == "no_verdict" and "recomputed nothing" in verdict["summary"]
