"""Stacks of Llama and GPT layers, written as people write them."""

import torch
from torch import nn
from torch.nn import functional

from .workloads import chain


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.float()
        normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.weight * normed.to(x.dtype)


class Llama(nn.Module):
    """RMSNorm, rotary attention and SwiGLU."""

    def __init__(self, width, length):
        super().__init__()
        self.heads, hidden = max(width // 64, 2), width * 11 // 4
        self.norm1, self.norm2 = RMSNorm(width), RMSNorm(width)
        self.q, self.k, self.v, self.o = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)
        rates = 10000 ** -torch.linspace(0, 1, width // self.heads // 2)
        angles = torch.outer(torch.arange(length), rates).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def rotate(self, x):
        first, second = x.chunk(2, -1)
        return x * self.cos + torch.cat([-second, first], -1) * self.sin

    def forward(self, x):
        h = self.norm1(x)
        q, k, v = (
            project(h).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for project in (self.q, self.k, self.v)
        )
        mixed = functional.scaled_dot_product_attention(
            self.rotate(q), self.rotate(k), v, is_causal=True
        )
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        return x + self.feed_forward(self.norm2(x))

    def feed_forward(self, h):
        return self.down(functional.silu(self.gate(h)) * self.up(h))


class GPT(nn.Module):
    """LayerNorm, GELU and dropout 0.1."""

    def __init__(self, width, length):
        super().__init__()
        self.heads = max(width // 64, 2)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.o = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.drop = nn.Dropout(0.1)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(
            q, k, v, dropout_p=0.1 if self.training else 0.0, is_causal=True
        )
        x = x + self.drop(self.o(mixed.transpose(1, 2).flatten(2)))
        return x + self.drop(self.mlp(self.norm2(x)))


def stack(kind, device="cpu", layers=8, width=256, batch=4, length=128):
    """Returns ``(module, forward)``, and ``forward(ckpt)`` gives the loss."""
    module = nn.ModuleList(kind(width, length) for _ in range(layers)).to(device)
    x = torch.randn(batch, length, width, device=device, requires_grad=True)
    return chain(module, x)
