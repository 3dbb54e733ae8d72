"""The models. Each builder returns ``(module, forward)``, and ``forward(ckpt)`` gives the loss."""

import functools

import torch
from torch import nn


def siblings(device, regions=2000):
    net = nn.Sequential(nn.Linear(10, 1000), nn.ReLU(), nn.Linear(1000, 10)).to(device)
    x = torch.randn(1, 10, device=device, requires_grad=True)
    return net, lambda ckpt: torch.stack([ckpt(net, x) for _ in range(regions)]).mean()


def _chain(layers, x):
    def forward(ckpt):
        h = x
        for layer in layers:
            h = ckpt(layer, h)
        return h.square().mean()

    return layers, forward


def transformer(device, layers, width, batch, length):
    heads = max(width // 64, 2)
    stack = nn.ModuleList(
        nn.TransformerEncoderLayer(width, heads, 4 * width, batch_first=True, norm_first=True)
        for _ in range(layers)
    )
    x = torch.randn(batch, length, width, device=device, requires_grad=True)
    return _chain(stack.to(device), x)


def convnet(device):
    def block():
        stages = [(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in "ab"]
        return nn.Sequential(*stages[0], *stages[1])

    x = torch.randn(16, 32, 32, 32, device=device, requires_grad=True)
    return _chain(nn.ModuleList(block() for _ in range(8)).to(device), x)


def distilgpt2(device):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device).train()
    tokens = torch.randint(model.config.vocab_size, (2, 128), device=device)

    def forward(ckpt):
        for block in model.transformer.h:
            block.gradient_checkpointing, block._gradient_checkpointing_func = True, ckpt
        return model(tokens, labels=tokens, use_cache=False).loss

    return model, forward


narrow = functools.partial(transformer, layers=40, width=16, batch=2, length=16)
wide = functools.partial(transformer, layers=12, width=256, batch=4, length=128)

WORKLOADS = {
    "2,000 sibling MLPs": siblings,
    "40 layers, width 16": narrow,
    "12 layers, width 256": wide,
    "BatchNorm convnet": convnet,
    "distilgpt2": distilgpt2,
}
