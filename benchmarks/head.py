"""A language model's step with its head deferred, beside the other ways to run that head."""

import copy
import functools
import statistics

import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn import functional

import safecheckpoint

from . import stacks
from .measure import interleaved_times, median_ratio, tensor_memory

TORCH, FUSED, OURS = "torch", "linear_cross_entropy", "apply(head=True)"
stock = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)


def plain_loss(head, hidden, targets):
    return functional.cross_entropy(head(hidden).float().flatten(0, 1), targets.flatten())


def fused_loss(head, hidden, targets):
    # Without options it makes all the logits, as the plain loss does.
    options = nn.LinearCrossEntropyOptions()
    hidden, targets = hidden.flatten(0, 1), targets.flatten()
    return functional.linear_cross_entropy(hidden, head.weight, targets, options=options)


class Small(nn.Module):
    def __init__(self, vocabulary, width, length):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(stacks.Llama(width, length) for _ in range(4))
        self.lm_head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens, is_stock):
        hidden = self.embed(tokens)
        for layer in self.layers:
            hidden = stock(layer, hidden) if is_stock else layer(hidden)
        return hidden


class DistilGPT2(nn.Module):
    def __init__(self):
        from transformers import AutoModelForCausalLM

        super().__init__()
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
        self.body, self.lm_head = model.transformer, model.lm_head

    def forward(self, tokens, is_stock):
        for block in self.body.h:
            block.gradient_checkpointing, block._gradient_checkpointing_func = is_stock, stock
        return self.body(tokens, use_cache=False).last_hidden_state


MODELS = {  # with the shape of the batch
    "4 layers of width 128, 32,000 words": (lambda: Small(32_000, 128, 128), (8, 128)),
    "4 layers of width 256, 128,000 words": (lambda: Small(128_000, 256, 128), (8, 128)),
    "distilgpt2": (DistilGPT2, (8, 256)),
}


def steps_of(model, text):
    ours = copy.deepcopy(model)
    safecheckpoint.apply(ours, head=True)

    def step(net, loss):
        loss(net.lm_head, net(text[:, :-1], is_stock=net is model), text[:, 1:]).backward()
        net.zero_grad()

    ways = {TORCH: (model, plain_loss), OURS: (ours, plain_loss)}
    if hasattr(functional, "linear_cross_entropy"):
        ways[FUSED] = model, fused_loss
    return {name: functools.partial(step, *way) for name, way in ways.items()}


def table(options):
    yield "Model", "Tokens", "Way", "Peak", "Against torch's", "Time", "Against torch's"
    for title, (build, (batch, length)) in MODELS.items():
        if options.offline and build is DistilGPT2:
            continue
        model = build().to(options.device)
        text = torch.randint(model.lm_head.out_features, (batch, length + 1), device=options.device)
        steps = steps_of(model, text)
        peaks = {name: tensor_memory(step, options.device)[0] for name, step in steps.items()}
        times = interleaved_times(steps, options.rounds, options.device)
        for name, peak in peaks.items():
            yield (
                title,
                f"{batch * length:,}",
                name,
                f"{peak / 2**20:,.0f} MiB",
                f"{peak / peaks[TORCH]:.2f}",
                f"{statistics.median(times[name]):.2f} s",
                f"{median_ratio(times[name], times[TORCH]):.2f}",
            )
