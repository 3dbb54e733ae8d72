"""DDP, FSDP, tensor parallel and pipelines on two ranks. The scenarios are in ranks.py."""

import pytest
import torch
from helpers import python

needs_fsdp2_on_cpu = pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="this torch's FSDP2 needs a GPU"
)
needs_pipelines_on_cpu = pytest.mark.skipif(
    torch.__version__ < (2, 7), reason="this torch's 1F1B hangs on gloo, without checkpointing too"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [
        ("ddp", "ddp_on_the_executor"),
        pytest.param(("fsdp2", "fsdp2_with_frozen_weights"), marks=needs_fsdp2_on_cpu),
        ("fsdp1",),
        ("a_function_that_torch_does_not_count",),
        ("apply_with_ddp",),
        pytest.param(("pipeline",), marks=needs_pipelines_on_cpu),
        pytest.param(("apply_with_fsdp2",), marks=needs_fsdp2_on_cpu),
        ("tensor_parallel", "the_check_starts_no_collective", "different_budgets"),
    ],
    ids=lambda names: names[0],
)
def test_equal_to_checkpointing_off(names):
    output = python("-m", "ranks", *names, timeout=240).stdout
    assert [output.count(f"{name}: ok") for name in names] == [2] * len(names)


@pytest.mark.slow
def test_an_error_on_one_rank_ends_the_job():
    done = python("-m", "ranks", "error_on_one_rank", check=False)
    assert done.returncode != 0 and "error_on_one_rank: ok" not in done.stdout
    assert "CheckpointError" in done.stderr
