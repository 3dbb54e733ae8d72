"""``run --fit`` on unchanged scripts of Lightning, and of transformers' Trainer with peft."""

import pytest
from fitting import LINE, compare


@pytest.mark.slow
def test_trainer_and_lightning(tmp_path):
    names = ["trainer", "trainer_with_its_switch", "lightning"]
    said, engines = compare(tmp_path, names, checkpointed=["trainer_with_its_switch"])
    head = "base_model.model.lm_head"
    assert LINE.format("PeftModelForCausalLM", "LlamaDecoderLayer", head) in said
    assert LINE.format("Language", "Block", "head") in said
    assert "a loss in tiles" in engines and "Forward hooks inside those blocks" in said
    assert "--fit could not always defer the logits" not in said
