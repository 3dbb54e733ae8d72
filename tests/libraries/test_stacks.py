"""Differential equations, preference training, private training and torch_remat."""

import contextlib

import pytest
import torch
from helpers import assert_same, leaf, mlp, outcome, plain, run_code
from torch import nn
from torch.utils.checkpoint import checkpoint

import safecheckpoint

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

    expected = outcome(program, plain)
    with safecheckpoint.report() as seen:
        assert outcome(program, checkpoint) == expected
    assert any(row["recomputed"] for row in seen.rows)
    assert ("OdeintAdjointMethod" in str(seen)) == (where == "adjoint")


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


@pytest.mark.needs("opacus")
@pytest.mark.parametrize("mode", ["hooks", "ghost"])
def test_opacus(mode):
    """Its hooks keep a list of activations on each layer, which the rewind used to disturb."""
    from opacus import PrivacyEngine

    def program(ckpt):
        class Net(nn.Sequential):
            def forward(self, t):
                return self[2](ckpt(self[1], self[0](t), use_reentrant=True))

        net, loss = Net(nn.Linear(8, 8), mlp(), nn.Linear(8, 3)), nn.CrossEntropyLoss()
        private, optimizer, *rest = PrivacyEngine().make_private(
            module=net,
            optimizer=torch.optim.SGD(net.parameters(), lr=0.5),
            criterion=loss,
            data_loader=torch.utils.data.DataLoader(range(60), batch_size=6),
            noise_multiplier=0.5,
            max_grad_norm=0.2,
            poisson_sampling=False,
            grad_sample_mode=mode,
        )
        loss = rest[0] if mode == "ghost" else loss
        for _ in range(3):
            optimizer.zero_grad()
            loss(private(torch.randn(6, 8)), torch.randint(3, (6,))).backward()
            optimizer.step()
        return net.state_dict()

    assert_same(program, checkpoint)


@pytest.mark.needs("torch_remat")
@pytest.mark.parametrize("case", ["usual", "budget", "large buffer", "counter"])
def test_torch_remat(case):
    """Its saved parts count on a recompute that skips them, whatever else happens to the region."""
    import torch_remat as remat

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 8)
            self.register_buffer("state", torch.zeros(2**20 if case == "large buffer" else 1))

        def counted(self, t):
            if case == "counter":
                self.state += 1
            return self.first(t)

        def forward(self, t):
            if case == "large buffer":
                self.state.fill_(2)
            h = remat.region(self.counted, "first", recompute=False)(t.tanh())
            remat.recompute_needs_tensor(h)
            h = remat.region(self.last, "last", recompute=False)((h + self.state[0]).sin())
            remat.recompute_needs_tensor(h)
            return h.cos()

    def program(ckpt):
        block, x = Block(), leaf()
        run = (
            block if ckpt is plain else remat.checkpoint(determinism_check="default")(block.forward)
        )
        run(run(x) if case == "large buffer" else x).sum().backward()
        return x.grad, block

    with safecheckpoint.budget("1GiB") if case == "budget" else contextlib.nullcontext():
        assert_same(program)
