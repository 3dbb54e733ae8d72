"""``run --fit``, and what it, ``--peak`` and ``--budget`` say about memory."""

import json
import re
import sys

import pytest
import torch
from fitting import RUN, compare, count_notices
from helpers import free_port, python

# The logits take 49 MiB, and each block's activations 4.
LARGE = """
    import resource, sys, torch
    from torch import nn
    def main(room=None, steps=3):
        blocks = [nn.Sequential(nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 64))
                  for _ in range(4)]
        model = nn.Sequential(nn.Embedding(25_000, 64), *blocks, nn.Linear(64, 25_000))
        optimizer = torch.optim.Adam(model.parameters())
        tokens = torch.randint(25_000, (512,))
        if room:
            used = int(open("/proc/self/status").read().split("VmData:")[1].split()[0]) * 1024
            resource.setrlimit(resource.RLIMIT_DATA, (used + room * 2**20,) * 2)
        for _ in range(steps):
            nn.functional.cross_entropy(model(tokens), tokens).backward()
            optimizer.step()
            optimizer.zero_grad()
"""
WEIGHTS = 4 * (25_000 * 129 + 4 * (2 * 64 * 1024 + 1088))
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.mark.slow
def test_loops_that_are_written_by_hand(tmp_path):
    names = ["by_hand", "never_calls_the_model", "checkpoints_itself", "gan"]
    said, engines = compare(tmp_path, names, checkpointed=["checkpoints_itself"])
    assert count_notices(said, "Language", "Block", "head") == 1
    assert "of ModuleList, --fit\n  - checkpointed 2 Block" in said
    assert (
        "found no repeated blocks to checkpoint" in said and "2 Block to the program's own" in said
    )
    assert "a loss in tiles" in engines


@pytest.mark.slow
def test_a_compiled_model(tmp_path):
    said, engines = compare(tmp_path, ["compiled"])
    assert "gave 2 Block to torch.compile" in said and "the compiler" in engines


@pytest.mark.slow
def test_two_ranks(tmp_path):
    names = ["ddp", "fsdp1", "fsdp1_by_block"]
    names += ["fsdp2"] * hasattr(torch.cpu.Stream, "record_event")  # Else it needs a GPU.
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}")
    said, engines = compare(tmp_path, names, launcher)
    assert count_notices(said, "DistributedDataParallel", "Block", "module.head") == 2
    assert "found no" not in said and "a loss in tiles" in engines


@pytest.mark.slow
def test_it_names_the_operator_that_needed_all_the_logits(write):
    source = LARGE.replace("model(tokens)", "model(tokens).cumsum(0)")
    said = python(*RUN, "--fit", write("train.py", source, "main(steps=1)")).stderr
    assert re.search(r"held the logits of 5 whole: cumsum needed it, at .*train.py:", said)


def test_it_says_why_it_found_nothing():
    done = python(*RUN, "--fit", "-c", "import torch; torch.ones(1, requires_grad=True).backward()")
    assert "--fit found no model" in done.stderr


@pytest.mark.slow
@on_linux
def test_a_step_that_ran_out_of_memory_fits(write):
    program = write("train.py", LARGE, "main(room=int(sys.argv[1]))")
    failed = python(*RUN, "--peak", "90%", program, 130, check=False)
    assert failed.returncode == 1 and "the program ran out of memory" in failed.stderr
    assert "--peak 90% did nothing, as no region was ever made" in failed.stderr
    assert re.search(rf"weights +{WEIGHTS / 2**20:.1f} MiB", failed.stderr)
    assert "What to try next: add --fit" in failed.stderr
    done = python(*RUN, "--fit", program, 130)
    assert "What" not in done.stderr


@pytest.mark.slow
@on_linux
def test_a_share_respects_the_limit_of_the_process(write):
    """It used to be a share of the machine's memory, so the budget grew until the job died."""
    rest = """
        used = int(open("/proc/self/status").read().split("VmData:")[1].split()[0]) * 1024
        blocks = nn.Sequential(*[nn.Sequential(nn.Linear(8, 8192), nn.Tanh(), nn.Linear(8192, 8))
                                 for _ in range(40)])
        resource.setrlimit(resource.RLIMIT_DATA, (used + 250 * 2**20,) * 2)
        for _ in range(5):
            blocks(torch.randn(512, 8)).sum().backward()  # too few rows for tiles
    """
    said = python(*RUN, "--fit", "--peak", "90%", write("train.py", LARGE, rest)).stderr
    assert 0 < int(re.search(r"It saved (\d+)% of the recomputes, \d+ of 200", said)[1]) < 50


@pytest.mark.slow
def test_over_its_limit_it_says_where_the_memory_went(write, tmp_path):
    report = tmp_path / "report.json"
    options = ("--fit", "--peak", "100MiB", "--report-json", report)
    said = python(*RUN, *options, write("train.py", LARGE, "main()")).stderr
    assert re.search(r"--peak 100MiB is 104,857,600 bytes\. The peak was .*, which is over", said)
    assert "It saved 0% of the recomputes, 0 of 12." in said and "What to try next" in said
    memory = json.loads(report.read_text())["memory"]  # The model is gone by now.
    parts = memory["parts"]
    assert parts["weights"] == parts["gradients"] == WEIGHTS
    assert parts["optimizer_state"] == pytest.approx(2 * WEIGHTS, rel=0.001)
    assert sum(parts.values()) == memory["peak_bytes"]


@pytest.mark.slow
def test_a_peak_without_regions_is_loud(write):
    """It used to say nothing, however far the program went over."""
    said = python(*RUN, "--peak", "100MiB", write("train.py", LARGE, "main()")).stderr
    assert "did nothing, as no region was ever made" in said and "next: add --fit" in said
    assert re.search(rf"weights +{WEIGHTS / 2**20:.1f} MiB", said)


@pytest.mark.slow
def test_a_budget_ends_with_what_it_saved(write):
    said = python(*RUN, "--fit", "--budget", "1GB", write("train.py", LARGE, "main()")).stderr
    assert re.search(r"is 1,000,000,000 bytes\. The peak was .* saved 100% .* 12 of 12", said)
    assert "What" not in said and "warning" not in said
