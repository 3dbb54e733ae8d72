"""The models. Each builder returns ``(module, forward)``, and ``forward(ckpt)`` gives the loss."""

import functools
import itertools
import types

import torch
from torch import nn

import safecheckpoint


def siblings(device, regions=2000):
    net = nn.Sequential(nn.Linear(10, 1000), nn.ReLU(), nn.Linear(1000, 10)).to(device)
    x = torch.randn(1, 10, device=device, requires_grad=True)
    return net, lambda ckpt: torch.stack([ckpt(net, x) for _ in range(regions)]).mean()


def chain(layers, x):
    def forward(ckpt):
        h = x
        for layer in layers:
            h = ckpt(layer, h)
        return h.square().mean()

    return layers, forward


def tiny(device, second):
    """The smallest regions that anyone writes. Each costs little more than its bookkeeping."""
    layers = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), second()) for _ in range(200))
    return chain(layers.to(device), torch.randn(4, 16, device=device, requires_grad=True))


def transformer(device, layers, width, batch, length):
    heads = max(width // 64, 2)
    stack = nn.ModuleList(
        nn.TransformerEncoderLayer(width, heads, 4 * width, batch_first=True, norm_first=True)
        for _ in range(layers)
    )
    x = torch.randn(batch, length, width, device=device, requires_grad=True)
    return chain(stack.to(device), x)


def convnet(device):
    def block():
        stages = [(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in "ab"]
        return nn.Sequential(*stages[0], *stages[1])

    x = torch.randn(16, 32, 32, 32, device=device, requires_grad=True)
    return chain(nn.ModuleList(block() for _ in range(8)).to(device), x)


def _small_conv_blocks(device, count):
    def block():
        return nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())

    x = torch.randn(8, 16, 16, 16, device=device, requires_grad=True)
    return nn.ModuleList(block() for _ in range(count)).to(device), x


def closure_over_blocks(device):
    """Each region closes over a tuple of all the blocks, and runs one of them."""
    blocks, x = _small_conv_blocks(device, 64)

    def segment(start, end, functions):
        def run(h):
            for index in range(start, end):
                h = functions[index](h)
            return h

        return run

    def forward(ckpt):
        h, functions = x, tuple(blocks)
        for start in range(len(functions)):
            h = ckpt(segment(start, start + 1, functions), h)
        return h.square().mean()

    return blocks, forward


class _Indexed(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = blocks

    def forward(self, h, ckpt):
        for i in range(len(self.blocks)):
            h = ckpt(lambda h, i=i: self.blocks[i](h), h)
        return h.square().mean()


def indexed_blocks(device):
    blocks, x = _small_conv_blocks(device, 100)
    return blocks, functools.partial(_Indexed(blocks), x)


def indexed_frozen_layers(device):
    layers, _ = transformer(device, layers=48, width=128, batch=4, length=32)
    x = torch.randn(4, 32, 128, device=device, requires_grad=True)
    return layers, functools.partial(_Indexed(layers.requires_grad_(False)), x)


class _Stack(nn.Module):
    """Its method gets the index of a block, and the number of the step."""

    def __init__(self, blocks):
        super().__init__()
        self.blocks, self.steps = blocks, itertools.count()

    def run(self, index, h, _step):
        return h + self.blocks[index](h)

    def forward(self, h, ckpt):
        step = next(self.steps)
        for index in range(len(self.blocks)):
            h = ckpt(self.run, index, h, step)
        return h.mean()


def numbered_steps(device, count=200):
    blocks, x = _small_conv_blocks(device, count)
    return blocks, functools.partial(_Stack(blocks), x)


def under_a_small_budget(device):
    blocks, forward = numbered_steps(device)
    return blocks, within("1MiB", forward)


def within(size, forward):
    def run(ckpt):
        with safecheckpoint.budget(size):
            return forward(ckpt)

    return run


def _mlp(width=64):
    wide = 4 * width
    return nn.Sequential(
        nn.LayerNorm(width), nn.Linear(width, wide), nn.GELU(), nn.Linear(wide, width)
    )


def blocks_with_lists(device):
    blocks = nn.ModuleList(_mlp() for _ in range(100)).to(device)
    for block in blocks:
        block.window, block.settings = [7, 7], {"widths": [64, 256]}
    x = torch.randn(64, 64, device=device, requires_grad=True)
    return blocks, functools.partial(_Stack(blocks), x)


class _Sparse(nn.ModuleList):
    def forward(self, h, chosen):
        return h + sum(self[index % len(self)](h) for index in chosen)


def two_of_many_experts(device):
    layers = nn.ModuleList(_Sparse(_mlp() for _ in range(256)) for _ in range(4)).to(device)
    x, steps = torch.randn(256, 64, device=device, requires_grad=True), itertools.count()

    def forward(ckpt):
        h, step = x, next(steps)
        for layer in layers:
            h = ckpt(layer, h, (step, step + 9))
        return h.mean()

    return layers, forward


class _GraphLayer(nn.Linear):
    def forward(self, h, graph):
        return torch.sparse.mm(graph.matrix, super().forward(h)).relu()


def graph_as_argument(device, nodes=2708):
    neighbours = torch.randint(nodes, (nodes, 4)).tolist()
    matrix = torch.eye(nodes, device=device).to_sparse()
    graph = types.SimpleNamespace(neighbours=neighbours, matrix=matrix)
    layers = nn.ModuleList(_GraphLayer(64, 64) for _ in range(8)).to(device)
    x = torch.randn(nodes, 64, device=device, requires_grad=True)

    def forward(ckpt):
        h = x
        for layer in layers:
            h = ckpt(layer, h, graph)
        return h.mean()

    return layers, forward


class _Logging(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128))
        self.losses = list(torch.rand(4000))

    def block(self, h):
        return h + self.body(h)

    def forward(self, h, ckpt):
        for _ in range(16):
            h = ckpt(self.block, h)
        return h.square().mean()


def method_beside_a_log(device):
    model = _Logging().to(device)
    return model, functools.partial(model, torch.randn(64, 128, device=device, requires_grad=True))


class _Experts(nn.ModuleList):
    def forward(self, h):
        parts = h.chunk(len(self))
        return torch.cat([expert(part) for expert, part in zip(self, parts, strict=True)])


def experts(device):
    """With a process group, a region also watches for weights that sharding swaps."""
    if not torch.distributed.is_initialized():
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    layer = _Experts(
        nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)) for _ in range(256)
    )
    x = torch.randn(1024, 32, device=device, requires_grad=True)
    return chain(nn.ModuleList([layer]).to(device), x)


def distilgpt2(device):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device).train()
    tokens = torch.randint(model.config.vocab_size, (2, 128), device=device)

    def forward(ckpt):
        for block in model.transformer.h:
            block.gradient_checkpointing, block._gradient_checkpointing_func = True, ckpt
        return model(tokens, labels=tokens, use_cache=False).loss

    return model, forward


def narrow_llama(device, has_lora=False):
    """transformers' own layers, so narrow that the host sets the pace, as it can on a GPU."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=8, num_attention_heads=2, **sizes))
    layers = model.model.layers
    model.enable_input_require_grads()  # A reentrant checkpoint gives no gradient without one.
    if has_lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear"))
    model, tokens = model.to(device).train(), torch.randint(64, (2, 8), device=device)

    def forward(ckpt):
        for layer in layers:
            layer.gradient_checkpointing, layer._gradient_checkpointing_func = True, ckpt
        return model(tokens, labels=tokens, use_cache=False).loss

    return model, forward


narrow = functools.partial(transformer, layers=40, width=16, batch=2, length=16)
wide = functools.partial(transformer, layers=12, width=256, batch=4, length=128)

WORKLOADS = {
    "One Linear and ReLU, 200 times": functools.partial(tiny, second=nn.ReLU),
    "One Linear and BatchNorm, 200 times": functools.partial(
        tiny, second=functools.partial(nn.BatchNorm1d, 16)
    ),
    "2,000 sibling MLPs": siblings,
    "40 layers, width 16": narrow,
    "8 Llama layers, width 32": narrow_llama,
    "The same with LoRA on every linear layer": functools.partial(narrow_llama, has_lora=True),
    "12 layers, width 256": wide,
    "BatchNorm convnet": convnet,
    "distilgpt2": distilgpt2,
}
# Each region can reach far more than it uses. The experts come last: their process group stays.
WIDE_REACH = {
    "A closure over 64 conv-BatchNorm blocks runs one": closure_over_blocks,
    "`self.blocks[i](h)`, over 100 such blocks": indexed_blocks,
    "The same over 48 frozen layers, width 128": indexed_frozen_layers,
    "A method beside a list of 4,000 logged tensors": method_beside_a_log,
    "A method over 200 conv blocks, with the step's number as an argument": numbered_steps,
    "The same under a budget of 1 MiB": under_a_small_budget,
    "A method over 100 MLPs that each have a list and a dict": blocks_with_lists,
    "2 of 256 experts, others in each step": two_of_many_experts,
    "A graph of 2,708 nodes as an argument": graph_as_argument,
    "256 small experts, with a process group": experts,
}
