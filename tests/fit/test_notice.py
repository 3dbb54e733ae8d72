"""What fit says at the end of the first step, and about the peak, is what happened."""

import re
import sys

import pytest
import torch
from fit.one_pass import WIDTH, Block, Model, compare, loss_of, tokens, train
from helpers import python
from torch import nn
from torch.nn import functional

import safecheckpoint
from safecheckpoint._memory import Phase, advice


def test_it_speaks_once_when_the_first_backward_has_ended(capsys):
    with safecheckpoint.fit():
        loss = loss_of(model := Model(), 512)
        assert not capsys.readouterr().err
        loss.backward()
        lines = capsys.readouterr().err.splitlines()
        train(model, lambda model: loss_of(model, 512))
    assert not capsys.readouterr().err
    assert lines[0] == "safecheckpoint: in the first step of Model, --fit"
    assert re.fullmatch(r"  - checkpointed 2 Block, whose activations take \d.* KiB\.", lines[1])
    assert lines[2:] == [
        "  - ran the MLPs in tiles.",
        "  - computed the logits of head in tiles, and never held all 320.0 KiB.",
    ]


def test_it_names_the_operator_that_made_the_logits_real():
    said = compare(lambda: train(Model(), lambda model: model(tokens()).cumsum(0).mean())).said
    assert re.search(r"held the logits of head whole: cumsum needed it, at .*notice.py:\d+", said)
    assert "in tiles" not in said


def test_a_batch_that_is_too_small_for_tiles():
    said = compare(lambda: train(Model(), lambda model: loss_of(model, 1))).said
    assert "whole: with so few tokens" in said and "in tiles" not in said


def test_a_trainer_that_never_calls_the_head():
    class Fused(Model):
        def forward(self, tokens):
            h = self.embed(tokens)
            for block in self.blocks:
                h = block(h)
            return functional.linear(h, self.head.weight)

    assert "logits of head, as that layer was not called" in compare(lambda: train(Fused())).said


def test_blocks_whose_forward_is_called_directly():
    class Direct(Model):
        def forward(self, tokens):
            return self.head(self.blocks[1].forward(self.blocks[0].forward(self.embed(tokens))))

    outcome = compare(lambda: train(Direct()))
    assert outcome.recomputes == 0 and "checkpointed no block" in outcome.said


def test_what_is_new_in_a_later_step_is_said_then():
    def program():
        train(model := Model())
        return train(model, lambda model: model(tokens()).cumsum(0).mean())

    _, later = compare(program).said.split("in the last step of Model, --fit\n")
    assert later.startswith("  - held the logits of head whole") and later.count("\n") == 1


def test_a_model_without_logits_gets_no_word_on_them():
    def program():
        model = nn.Sequential(Block(), Block(), nn.Linear(WIDTH, 2))
        return train(model, lambda model: model(torch.randn(2, 3, WIDTH)).mean())

    said = compare(program).said
    assert "checkpointed 2 Block" in said and "logits" not in said


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is an accelerator")
def test_offload_says_that_it_does_nothing_without_an_accelerator():
    outcome = compare(lambda: train(Model()), offload=True)
    assert outcome.recomputes == 6 and "--offload does nothing" in outcome.said
    refused = python("-m", "safecheckpoint", "run", "--offload", "-c", "pass", check=False)
    assert refused.returncode and "Add --fit" in refused.stderr


def test_advice_is_about_what_was_in_memory_at_the_time():
    parts = {"weights": 5, "largest_region": 60, "evaluation": 50, "python": 500, "rest": 1}
    memory = {"device": "cpu", "peak_bytes": 616, "parts": parts}
    assert advice(memory, {}, Phase.EVALUATION) == "a smaller batch in the evaluation"
    assert advice(memory, {}, Phase.BACKWARD).startswith("a smaller batch or shorter")
    parts["kv_cache"] = 20
    assert "use_cache=False" in advice(memory, {}, Phase.BACKWARD)


# The logits take 98 MiB.
PROGRAM = """
import torch, safecheckpoint
from torch import nn
safecheckpoint.fit(peak="100MiB")
blocks = [nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)) for _ in range(2)]
model = nn.Sequential(nn.Embedding(25_000, 16), *blocks, nn.Linear(16, 25_000))
tokens = torch.randint(25_000, (1024,))
for _ in range(2):
    {}
"""


def parts_and_text(step):
    said = python("-c", PROGRAM.format(step)).stderr
    rows = re.findall(r"^  (\w.*?) +([\d.]+) (MiB|GiB)$", said, re.M)
    return {name: float(size) * 1024 ** (unit == "GiB") for name, size, unit in rows}, said


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_table_shows_that_real_logits_set_the_peak():
    parts, said = parts_and_text("model(tokens).cumsum(0).sin().cos().square().mean().backward()")
    assert parts["the logits"] > 400 > 4 * parts.get("the rest", 0)
    assert parts["Python and its libraries"] > 100 and "The peak came in the loss." in said
    assert "next: write the loss so that it can run in tiles: cumsum needed it" in said
    assert "cache" not in said


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_table_shows_that_an_evaluation_set_the_peak():
    step = "model(tokens).logsumexp(-1).mean().backward()"
    parts, said = parts_and_text(f"{step}\n    with torch.no_grad(): model(tokens).cumsum(0)")
    assert parts["an evaluation"] > 150 > parts.get("the logits", 0)
    assert "The peak came in an evaluation" in said and "smaller batch in the evaluation" in said


def test_the_runs_of_verify_give_no_false_notice(capsys):
    model = Model()
    with safecheckpoint.fit():
        assert safecheckpoint.verify(lambda: loss_of(model).backward())
    said = capsys.readouterr().err
    assert "checkpointed 2 Block" in said and "checkpointed no block" not in said
