"""Checks that run alike on the CPU, on CUDA and on the second device, some in a fresh process."""

import contextlib
import io
import itertools
import weakref
from unittest import mock

import torch
import torch.nn.functional as F
from helpers import assert_same, leaf, mlp, plain, recomputes, seed
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

import safecheckpoint
from safecheckpoint._call import inputs as offloaded


def assert_close(program, device):
    """Ours runs first. CUDA's attention adds its gradients in no fixed order, so allow rounding."""
    seed()
    with safecheckpoint.report() as report:
        got = [tensor.cpu().float() for tensor in program(safecheckpoint.checkpoint)]
    seed()
    for ours, truth in zip(got, program(plain), strict=True):
        truth = truth.cpu().float()
        assert (ours - truth).norm() <= (0.02 * truth.norm() if device == "cuda" else 0)
    assert recomputes(report) > 0


def attention_first(device):
    def attend(t):
        return F.scaled_dot_product_attention(t, t.sin(), t.cos(), dropout_p=0.2, is_causal=True)

    def program(ckpt):
        x = leaf(2, 4, 128, 64)
        ckpt(attend, ckpt(attend, x.to(device, torch.bfloat16))).square().sum().backward()
        return [x.grad]

    assert_close(program, device)


class Residual(nn.Sequential):
    def forward(self, h):
        return h + super().forward(h)


def tiles(device, autocast):
    """An MLP and three narrowings of the logits, with enough tokens for a GPU's tiles."""

    def gradients():
        seed()
        blocks = [Residual(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8)) for _ in range(2)]
        model = nn.Sequential(*blocks, nn.Linear(8, 300)).to(device)
        x, targets = torch.randn(2, 4096, 8).to(device), torch.randint(300, (2, 4095)).to(device)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            logits = model(x)[:, :-1] / 0.8
            loss = F.cross_entropy(logits.transpose(1, 2), targets)
            loss = loss + logits.logsumexp(-1).square().mean() + logits.topk(2).values.mean()
        loss.backward()
        return torch.cat([each.grad.cpu().flatten() for each in model.parameters()])

    with safecheckpoint.fit(), safecheckpoint.report() as report:
        ours = gradients()
    expected = gradients()
    assert (ours - expected).norm() <= (2e-2 if autocast else 1e-4) * expected.norm()
    engines = {row["engine"] for row in report.rows}
    assert engines == {"safecheckpoint", "a loss in tiles", "an MLP in tiles"}, str(report)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(64, 64)

    def forward(self, h, memory, mask, gate):
        return h + self.mix(h + memory * mask).tanh() * gate.sin()


def fit_with_offload(device):
    """Of four arguments, only the one that is large and is each layer's own goes to the host."""

    class Decoder(nn.ModuleList):
        def forward(self, h, memory, mask):
            for block in self:
                inputs.append(weakref.ref(h))
                h = block(h, memory, mask, h[:1] * 1)
            return h.square().mean()

    def gradients():
        seed()
        model, x = Decoder(Attending() for _ in range(4)).to(device), leaf(4096, 64)
        loss = model(x.to(device) * 1, x.to(device).cos(), torch.rand(4096, 64).to(device))
        alive = sum(each() is not None for each in inputs)
        loss.backward()
        return alive, [x.grad, *(each.grad.cpu() for each in model.parameters())]

    inputs, moved, save_on_cpu = [], [], offloaded.save_on_cpu

    def counting(**options):
        hooks = save_on_cpu(**options)
        pack = hooks.pack_hook
        hooks.pack_hook = lambda tensor: (moved.append(packed := pack(tensor)), packed)[1]
        return hooks

    with (
        mock.patch.object(offloaded, "save_on_cpu", counting),
        contextlib.redirect_stderr(io.StringIO()) as said,
        safecheckpoint.fit(offload=True),
    ):
        alive, ours = gradients()
    torch.testing.assert_close(ours, gradients()[1])
    # The last block's input is needed first, and stays.
    assert alive == 0 and [(t.device.type, t.nbytes) for _, t in moved] == [("cpu", 2**20)] * 3
    assert device != "cuda" or all(tensor.is_pinned() for _, tensor in moved)
    assert "moved 3.0 MiB of their inputs to the host" in said.getvalue()


def llama_layer(device, dtype):
    """A decoder layer, its input, and its keyword arguments."""
    from transformers.models.llama import modeling_llama as llama

    config = llama.LlamaConfig(
        hidden_size=128,
        intermediate_size=256,
        num_attention_heads=2,
        num_key_value_heads=1,
        attention_dropout=0.1,
        attn_implementation="sdpa",
    )
    x, positions = torch.randn(2, 32, 128, dtype=dtype), torch.arange(32)[None]
    tables = llama.LlamaRotaryEmbedding(config)(x, positions)
    keywords = {
        "position_embeddings": tuple(table.to(device) for table in tables),
        "position_ids": positions.to(device),
    }
    layer = llama.LlamaDecoderLayer(config, 0).to(device, dtype)
    return layer, x.to(device).requires_grad_(), keywords


def llama(device, autocast):
    def program(ckpt):
        layer, x, keywords = llama_layer(device, torch.float32 if autocast else torch.bfloat16)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            out = ckpt(layer, ckpt(layer, x, **keywords), **keywords)
        out.float().square().sum().backward()
        return [x.grad, *(parameter.grad for parameter in layer.parameters())]

    assert_close(program, device)


def offloading(device):
    """An offloader frees its copy at the unpack, and some packed tensors were never unpacked."""

    def program(ckpt):
        parked, tickets = {}, itertools.count()

        def pack(tensor):
            parked[ticket := next(tickets)] = tensor.detach().to("cpu", copy=True)
            return ticket

        net, x = nn.Sequential(mlp(dropout=0.5), nn.LayerNorm(8)).to(device), leaf()
        h, mask = x.to(device), torch.rand(6, 8, device=device)
        with saved_tensors_hooks(pack, lambda ticket: parked.pop(ticket).to(device)):
            for _ in range(3):
                h = ckpt(lambda t, mask: net(t * mask), h, mask=mask)
        h.sin().sum().backward()
        assert not parked and (ckpt is plain or next(tickets) == 3)
        return x.grad, net

    assert_same(program)
