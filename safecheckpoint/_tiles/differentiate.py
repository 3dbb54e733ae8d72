"""The tiles' own calls of autograd, which must not be taken for the end of a training step."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import torch
from torch import Tensor


class _Running(threading.local):
    depth = 0


_running = _Running()


def differentiate(
    result: Tensor, inputs: Sequence[Tensor], gradient: Tensor, creates_graph: bool = False
) -> Sequence[Tensor | None]:
    depth = _running.depth
    try:
        _running.depth = depth + 1
        return torch.autograd.grad(
            result, inputs, gradient, create_graph=creates_graph, allow_unused=True
        )
    finally:
        _running.depth = depth


def is_differentiating_a_tile() -> bool:
    return _running.depth > 0
