"""Checks that run alike on the CPU, on CUDA and on the second device, some in a fresh process."""

import itertools

import torch
import torch.nn.functional as F
from helpers import assert_same, leaf, mlp, plain, recomputes, seed
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

import safecheckpoint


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
