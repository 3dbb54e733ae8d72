"""examples/finetune.py on pretrained distilgpt2."""

import hashlib
import re

import pytest
import torch
from helpers import ROOT, python, recomputes

import safecheckpoint
from benchmarks.measure import tensor_memory
from examples import finetune


def run(checkpointing):
    torch.manual_seed(0)
    batches = finetune.make_batches(finetune.reference_text()[:20_000], 2, 2, 64)
    model, steps = finetune.load_model("cpu", checkpointing), []
    for loss in finetune.train(model, batches):
        digests = [hashlib.sha256(p.grad.numpy()).digest() for p in model.parameters()]
        steps.append((loss, digests))
    kept = []
    _, held = tensor_memory(lambda: kept.append(model.transformer(batches[0], use_cache=False)))
    return steps, held


@pytest.mark.slow
def test_same_losses_and_gradients_with_less_memory(patched):
    expected, plain_memory = run(checkpointing=False)
    with safecheckpoint.report() as report:
        got, memory = run(checkpointing=True)
    assert got == expected
    assert memory < 0.2 * plain_memory
    assert recomputes(report) == 2 * 6


@pytest.mark.slow
def test_the_command():
    script = ROOT / "examples" / "finetune.py"
    assert "import safecheckpoint" not in script.read_text()
    options = ("--steps=2", "--length=16")
    done = python("-m", "safecheckpoint", "run", "--report", script, *options, timeout=600)
    assert len(done.stdout.split()) == 3 and "2/2" in done.stderr
    assert re.search(r"GPT2Block\S* at \S+ +12 +12 ", done.stderr)


@pytest.mark.slow
def test_fit_keeps_the_loss_of_the_readmes_script():
    script = ROOT / "examples" / "lora.py", "--steps=2", "--batch-size=2", "--length=256"
    plain = python(*script, timeout=600)
    fitted = python("-m", "safecheckpoint", "run", "--fit", "--report", *script, timeout=600)
    losses = [float(re.search(r"mean loss ([\d.]+)", run.stdout)[1]) for run in (plain, fitted)]
    assert losses[0] == pytest.approx(losses[1], abs=2e-4)
    assert re.search(r"GPT2Block\S* at \S+ +12 +12 ", fitted.stderr)
    assert "a loss in tiles" in fitted.stderr and "the real logits" not in fitted.stderr
