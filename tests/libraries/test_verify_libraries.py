"""``verify`` on a script of transformers that has run before."""

import pytest
from helpers import python

SCRIPT = """
import os, torch, transformers
from safetensors.torch import save_file
sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).train()
model.activation_checkpointing_enable()
model.handle = model.register_forward_hook(lambda *_: None)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for tokens in torch.randint(50, (5, 2, 8)):
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    model.save_pretrained(".")
    save_file({"tokens": tokens}, "batch.new")
    os.replace("batch.new", "batch")
"""


@pytest.mark.slow
def test_its_weights_are_put_back_and_a_hooks_handle_is_no_difference(tmp_path):
    before = {tmp_path / name: name for name in ("model.safetensors", "batch")}
    for path, text in before.items():
        path.write_text(text)
    python("-m", "safecheckpoint", "verify", "-c", SCRIPT, cwd=tmp_path, timeout=600)
    assert {path: path.read_text() for path in tmp_path.iterdir()} == before
