"""A language model whose peak is its logits, and a head that is checkpointed in chunks.

Checkpointing the layers does not help here: the logits, their log-softmax and its gradient each
take tokens times vocabulary floats. A chunk's logits exist only while that chunk runs.

    python examples/chunked_head.py
"""

import torch
from torch import nn
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile

from safecheckpoint import checkpoint


def chunked_loss(head, hidden, targets, chunks, checkpoint=checkpoint):
    """The mean cross-entropy of ``head(hidden)``, over the targets that are not -100."""

    def summed(hidden, targets):
        return functional.cross_entropy(head(hidden).float(), targets, reduction="sum")

    pairs = zip(hidden.flatten(0, -2).chunk(chunks), targets.flatten().chunk(chunks), strict=True)
    return sum(checkpoint(summed, *pair) for pair in pairs) / (targets != -100).sum()


class LanguageModel(nn.Module):
    def __init__(self, vocabulary=32_000, width=128):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 4 * width, batch_first=True) for _ in range(2)
        )

    def forward(self, tokens, targets, checkpoints_layers=True, chunks=None):
        hidden, mask = (
            self.embed(tokens),
            nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], tokens.device),
        )
        for layer in self.layers:
            hidden = checkpoint(layer, hidden, mask) if checkpoints_layers else layer(hidden, mask)
        if chunks is not None:
            return chunked_loss(self.head, hidden, targets, chunks)
        return functional.cross_entropy(self.head(hidden).flatten(0, -2), targets.flatten())


def peak_of_step(model, *args, **kwargs):
    """The loss, and the most bytes that the step's tensors took at once, gradients included."""
    model.zero_grad()
    torch.manual_seed(0)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        loss = model(*args, **kwargs)
        loss.backward()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    level = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        level += event.nbytes()
        peak = max(peak, level)
    return loss.item(), peak


def main():
    torch.manual_seed(0)
    model, text = LanguageModel(), torch.randint(32_000, (8, 129))
    ways = {
        "no checkpointing": {"checkpoints_layers": False},
        "the layers": {},
        "the layers, and the head in 8 chunks": {"chunks": 8},
    }
    for name, options in ways.items():
        loss, peak = peak_of_step(model, text[:, :-1], text[:, 1:], **options)
        print(f"{name:38}{peak / 2**20:5.0f} MiB   loss {loss:.4f}")


if __name__ == "__main__":
    main()
