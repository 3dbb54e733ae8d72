"""DeepSpeed's own checkpoint, and torch's under ZeRO-3. The scenarios are in deepspeed_rank.py."""

import pytest
from helpers import python

pytestmark = [pytest.mark.slow, pytest.mark.needs("deepspeed")]
SCENARIOS = [
    "zero1",
    "zero2",
    "zero3",
    "return_values",
    "random_tracker",
    "memory_options",
    "arguments_that_are_used_again",
    "constant_outputs",
    "budget_and_grad",
    "ways_out",
    "blamed_by_verify_and_the_audit",
    "zero3_gathers_no_more_than_with_torchs",
    "zero3_with_kept_activations",
]


@pytest.fixture(scope="module")
def output():
    return python("-m", "deepspeed_rank", *SCENARIOS, timeout=900).stdout


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name, output):
    assert f"{name}: ok" in output.splitlines(), output.partition(f"{name}: failed")[2][:6000]
