"""A language model's step with its wide tensors in tiles, against the library's own switch."""

import contextlib
import copy
import functools
import io
import os
import statistics
from unittest import mock

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import safecheckpoint

from .measure import interleaved_times, median_ratio, tensor_memory

SWITCH, OURS = "the library's switch", "tiles"
FUSED, BY_HAND = "the switch and linear_cross_entropy", "the switch and an MLP tiled by hand"


def llama(words, width, wide, layers):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": wide, "num_attention_heads": width // 64}
    return LlamaForCausalLM(LlamaConfig(vocab_size=words, num_hidden_layers=layers, **sizes))


def logits_of(model, text):
    return model(text[:, :-1], use_cache=False).logits


def cross_entropy(model, text):
    return functional.cross_entropy(logits_of(model, text).flatten(0, 1), text[:, 1:].flatten())


def fused_cross_entropy(model, text):
    hidden = model.base_model(text[:, :-1], use_cache=False).last_hidden_state.flatten(0, 1)
    # Without options it makes all the logits, as the plain loss does.
    options, weight = nn.LinearCrossEntropyOptions(), model.lm_head.weight
    return functional.linear_cross_entropy(hidden, weight, text[:, 1:].flatten(), options=options)


def z_loss_and_accuracy(model, text):
    logits, targets = logits_of(model, text).flatten(0, 1), text[:, 1:].flatten()
    accuracy = (logits.argmax(-1) == targets).float().mean()
    penalty = logits.logsumexp(-1).square().mean()
    return functional.cross_entropy(logits, targets) + 1e-4 * penalty + accuracy


SMALL = "Llama: 8 layers of width 256, 16,000 words", functools.partial(llama, 16_000, 256, 896, 8)
LONG = "Llama: 3 layers of width 128, MLP of 1,024", functools.partial(llama, 256, 128, 1024, 3)
JOBS = [  # a model, the shape of the batch, a loss, and the other way to try
    (*SMALL, (8, 256), cross_entropy, FUSED),
    (*SMALL, (8, 256), z_loss_and_accuracy, None),
    (*LONG, (1, 4096), cross_entropy, BY_HAND),
]


@contextlib.contextmanager
def fitting():
    """Without the setting for ``malloc``, which would reach every way. ``fit_flag`` has that."""
    with (
        mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="as it is"),
        contextlib.redirect_stderr(io.StringIO()),
        safecheckpoint.fit(),
    ):
        yield


def with_switch(model):
    model.activation_checkpointing_enable({"use_reentrant": False})
    return model


def tiled_by_hand(model):
    def run(forward, hidden):
        tiles = [checkpoint(forward, tile, use_reentrant=False) for tile in hidden.chunk(8, dim=1)]
        return torch.cat(tiles, dim=1)

    for layer in model.model.layers:
        layer.mlp.forward = functools.partial(run, layer.mlp.forward)
    return model


def steps_of(model, text, loss, other):
    def step(net, loss):
        with fitting() if net is fitted else contextlib.nullcontext():
            loss(net, text).backward()
        net.zero_grad()

    fitted = copy.deepcopy(model)
    ways = {SWITCH: (with_switch(model), loss), OURS: (fitted, loss)}
    if other == BY_HAND:
        ways[other] = tiled_by_hand(copy.deepcopy(model)), loss
    elif other == FUSED and hasattr(functional, "linear_cross_entropy"):
        ways[other] = model, fused_cross_entropy
    return {name: functools.partial(step, *way) for name, way in ways.items()}


def table(options):
    yield "Model", "Tokens", "Loss", "Way", "Peak", "Ratio", "Time", "Ratio"
    for title, build, (batch, length), loss, other in JOBS:
        model = build().train().to(options.device)
        text = torch.randint(model.config.vocab_size, (batch, length + 1), device=options.device)
        steps = steps_of(model, text, loss, other)
        peaks = {name: tensor_memory(step, options.device)[0] for name, step in steps.items()}
        times = interleaved_times(steps, options.rounds, options.device)
        for name, peak in peaks.items():
            yield (
                title,
                f"{batch} \N{MULTIPLICATION SIGN} {length:,}",
                loss.__name__.replace("_", " "),
                name,
                f"{peak / 2**20:,.0f} MiB",
                f"{peak / peaks[SWITCH]:.2f}",
                f"{statistics.median(times[name]):.2f} s",
                f"{median_ratio(times[name], times[SWITCH]):.2f}",
            )
