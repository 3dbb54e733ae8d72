"""Train a small language model in bfloat16, and fail if safecheckpoint raises a false alarm.

Nothing in these models differs between the passes, so any warning or error is false. Every other
step runs under a budget. The first and the last two are also compared with plain autograd.
"""

import argparse
import contextlib
import math
import sys
import warnings

import torch
from torch import nn
from torch.nn import functional

import safecheckpoint

from . import stacks
from .fitting import call

VOCABULARY = 256
SIZES = {  # layers, width, batch, length
    "cuda": (4, 512, 8, 256),
    "cpu": (4, 64, 4, 32),
}


class Experts(stacks.Llama):
    """Each token goes to 3 of 8 experts. Their shares change from step to step, and a GPU adds
    their results in no fixed order. The norms are torch's own, which a GPU fuses."""

    COUNT, CHOSEN = 8, 3

    def __init__(self, width, length):
        super().__init__(width, length)
        del self.gate, self.up, self.down
        self.norm1, self.norm2 = nn.RMSNorm(width), nn.RMSNorm(width)
        self.router = nn.Linear(width, self.COUNT, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(self.COUNT)
        )
        self.drop = nn.Dropout(0.1)
        self.register_buffer("load", torch.zeros(self.COUNT, dtype=torch.int64))

    def feed_forward(self, h):
        tokens = h.flatten(0, 1)
        weights, chosen = self.router(tokens).float().softmax(-1).topk(self.CHOSEN)
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=self.COUNT)
        self.load += counts
        rows = order // self.CHOSEN
        shares = zip(self.experts, tokens[rows].split(counts.tolist()), strict=True)
        results = torch.cat([expert(share) for expert, share in shares])
        results = results * weights.flatten()[order, None].to(h.dtype)
        return self.drop(torch.zeros_like(tokens).index_add(0, rows, results)).view_as(h)


class Model(nn.Module):
    def __init__(self, kind, layers, width, length):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, VOCABULARY)
        self.layers = nn.ModuleList(kind(width, length) for _ in range(layers))

    def forward(self, tokens, ckpt):
        h = self.embed(tokens)
        for layer in self.layers:
            h = ckpt(layer, h)
        targets = (tokens + 1) % VOCABULARY  # It can be learned in a few steps.
        return functional.cross_entropy(self.head(h).float().flatten(0, 1), targets.flatten())


KINDS = {"llama": stacks.Llama, "experts": Experts}


def gradient(model):
    return torch.cat([parameter.grad.flatten().float() for parameter in model.parameters()])


def plain_gradient(model, tokens, seed):
    """It leaves the buffers as they were."""
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    torch.manual_seed(seed)
    model.zero_grad()
    torch.func.functional_call(model, buffers, (tokens, call)).backward()
    return gradient(model)


def total(report, column):
    return sum(row[column] for row in report.rows)


def train(kind, steps, device):
    """Yields a sentence for each fault."""
    layers, width, batch, length = SIZES[device]
    print(f"{layers} layers of width {width}, {batch} x {length} tokens, bfloat16, {device}")
    torch.manual_seed(0)
    model = Model(kind, layers, width, length).to(device, torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    batches, losses = torch.randint(VOCABULARY, (steps, batch, length), device=device), []
    room = 0
    with safecheckpoint.report() as report:
        for step, tokens in enumerate(batches):
            if is_compared := step < 2 or step >= steps - 2:
                truth, again = (plain_gradient(model, tokens, step) for _ in range(2))
            torch.manual_seed(step)
            model.zero_grad()
            with safecheckpoint.budget(room) if step % 2 else contextlib.nullcontext():
                loss = model(tokens, safecheckpoint.checkpoint)
            loss.backward()
            losses.append(loss.item())
            # With this share of the first step's activations, some regions are thinned and the
            # others released.
            room = room or 0.35 * total(report, "released_bytes")
            if is_compared:
                error, noise = (
                    float((other - truth).norm() / truth.norm())
                    for other in (gradient(model), again)
                )
                print(f"step {step}: gradient off by {error:.1e}; two plain runs by {noise:.1e}")
                # Two runs on a GPU can agree by chance, so rounding is allowed there in any case.
                if not error <= (max(0.02, 3 * noise) if device == "cuda" else 0):
                    yield f"In step {step} the gradient is not that of plain autograd."
            optimizer.step()
    print(f"{steps} steps, loss from {losses[0]:.3f} to {losses[-1]:.3f}\n{report}")
    if not all(map(math.isfinite, losses)) or losses[-1] >= losses[0]:
        yield "The loss did not fall."
    if total(report, "recomputed") < layers * steps / 2:
        yield "Some regions outside the budget were not recomputed."
    routed = steps * batch * length * Experts.CHOSEN
    if kind is Experts and any(layer.load.sum() != routed for layer in model.layers):
        yield "A router did not count each token once."


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("model", choices=KINDS)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args(argv)
    if options.steps < 4:
        parser.error("--steps must be at least 4")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", safecheckpoint.CheckpointWarning)
        try:
            faults = list(train(KINDS[options.model], options.steps, device))
        finally:
            for warning in caught:
                print(f"{warning.category.__name__}: {warning.message}")
    if any(issubclass(warning.category, safecheckpoint.CheckpointWarning) for warning in caught):
        faults.append("safecheckpoint warned, which is a false alarm.")
    print(*faults or ["No false alarm."], sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(main())
