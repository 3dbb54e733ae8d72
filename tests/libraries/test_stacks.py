"""Differential equations, preference training, private training and torch_remat."""

import pytest
import torch
from helpers import assert_same, leaf, mlp, plain, run_code
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("patched")


class Dynamics(nn.Module):
    noise_type, sde_type = "diagonal", "ito"

    def __init__(self, ckpt):
        super().__init__()
        self.net, self.ckpt = mlp(), ckpt

    def forward(self, _time, state):
        return self.ckpt(self.net, state, use_reentrant=False)

    f = forward

    def g(self, _time, state):
        return 0.1 * state.sigmoid()


@pytest.mark.needs("torchdiffeq")
@pytest.mark.parametrize("where", ["each evaluation", "adjoint", "whole solve"])
def test_torchdiffeq(where):
    from torchdiffeq import odeint, odeint_adjoint

    def program(ckpt):
        inner, outer = (plain, ckpt) if where == "whole solve" else (ckpt, plain)
        dynamics, start = Dynamics(inner), leaf()
        solve = odeint_adjoint if where == "adjoint" else odeint
        path = outer(solve, dynamics, start, torch.tensor([0.0, 1.0]), rtol=1e-3, atol=1e-3)
        path[-1].square().sum().backward()
        return start.grad, dynamics

    assert_same(program, checkpoint)


@pytest.mark.needs("torchsde")
@pytest.mark.parametrize("where", ["each evaluation", "whole solve"])
def test_torchsde(where):
    import torchsde

    def program(ckpt):
        inner, outer = (plain, ckpt) if where == "whole solve" else (ckpt, plain)
        dynamics, start = Dynamics(inner), leaf()

        def solve(state):  # It seeds its Brownian motion from numpy's stream.
            return torchsde.sdeint(dynamics, state, [0.0, 1.0], dt=0.25, method="euler")

        outer(solve, start)[-1].square().sum().backward()
        return start.grad, dynamics

    assert_same(program, checkpoint)


PREFERENCES = """
    import datasets, tokenizers, transformers, trl, safecheckpoint
    from helpers import assert_same, plain

    words = {word: index for index, word in enumerate("pad end a b c d".split())}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="pad"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="pad", eos_token="end"
    )
    pairs = [{"prompt": "a b", "chosen": " c c a ", "rejected": " d b "}] * 4

    def program(ckpt):
        config = transformers.LlamaConfig(
            vocab_size=8, hidden_size=16, intermediate_size=16, num_hidden_layers=2,
            num_attention_heads=2, use_cache=False,
        )
        model, reference = (transformers.LlamaForCausalLM(config) for _ in range(2))
        arguments = trl.DPOConfig(
            "out", gradient_checkpointing=ckpt is not plain, max_steps=2, use_cpu=True, bf16=False,
            per_device_train_batch_size=2, learning_rate=0.01, save_strategy="no", report_to=[],
        )
        trainer = trl.DPOTrainer(
            model, reference, arguments, train_dataset=datasets.Dataset.from_list(pairs),
            processing_class=tokenizer,
        )
        return trainer.train().training_loss, model

    safecheckpoint.patch()
    assert_same(program)
"""


@pytest.mark.slow
@pytest.mark.needs("trl")
def test_trl_with_a_reference_pass(tmp_path):
    # A process of its own, since these are read at import, and without them TRL reports its use.
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HOME": str(tmp_path)}
    run_code(PREFERENCES, cwd=tmp_path, env=offline, timeout=600)
