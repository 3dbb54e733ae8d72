"""``run --fit`` on unchanged scripts of Lightning, and of transformers' Trainer with peft."""

import pytest
from fitting import compare, count_notices


@pytest.mark.slow
def test_trainer_and_lightning(tmp_path):
    names = ["trainer", "trainer_with_its_switch", "lightning"]
    said, engines = compare(tmp_path, names, checkpointed=["trainer_with_its_switch"])
    head = "base_model.model.lm_head"
    assert count_notices(said, "PeftModelForCausalLM", "LlamaDecoderLayer", head)
    assert count_notices(said, "Language", "Block", "head")
    assert "a loss in tiles" in engines
    assert "whole" not in said and "did not" not in said
