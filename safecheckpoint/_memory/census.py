"""The weights, gradients and optimizer state of the whole process.

A region knows only its own block, and a frozen weight is in no graph and in no optimizer. So they
are looked for among all objects. That takes some tens of milliseconds, and must be rare.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._base.objects import instances_of, is_a
from .._base.tensors import StorageKey, is_borrowed, is_dense, storages_of, tensors_in, total_bytes
from .._torch.modes import unobserved
from .parts import Part


class Census(NamedTuple):
    storages: dict[Part, set[StorageKey]]
    vocabularies: dict[int, int]  # of each language model's output layer, by the width of its input
    cpu_bytes: int  # of all the tensors on the CPU that Python holds


def take_census(has_run: bool) -> Census:
    """Until a model ``has_run``, the weights that it maps from a file are not in memory."""
    everything: list[object] = instances_of(nn.Module, torch.optim.Optimizer, Tensor)
    modules = [each for each in everything if is_a(each, nn.Module)]
    optimizers = [each for each in everything if is_a(each, torch.optim.Optimizer)]
    with unobserved():
        tensors = [each for each in everything if is_a(each, Tensor) and _is_defined(each)]
        found = [
            *(each for each in tensors if is_a(each, nn.Parameter)),
            *filter(_is_defined, _owned_by(modules)),
        ]
        weights = [each for each in found if not nn.parameter.is_lazy(each)]
        trained = [each for each in weights if each.requires_grad and each.is_leaf]
        # Between steps there may be no gradients, but each will be as large as its weight.
        gradients = [each.grad for each in trained if each.grad is not None] or trained
        states = [state for each in optimizers for state in vars(each).get("state", {}).values()]
        storages = {
            Part.WEIGHTS: storages_of(weights),
            Part.GRADIENTS: storages_of(gradients),
            Part.OPTIMIZER_STATE: storages_of(t for state in states for t in tensors_in(state)),
        }
        tensors = [each for each in tensors if is_dense(each) and each.is_cpu]
        on_cpu = storages_of(each for each in tensors if has_run or not is_borrowed(each))
    return Census(storages, _vocabularies(modules), total_bytes(on_cpu))


def _is_defined(tensor: Tensor) -> bool:
    """In older releases of torch, the collector can empty a dropped tensor and still list it."""
    try:
        return tensor.device is not None
    except RuntimeError:
        return False


def _owned_by(modules: Iterable[nn.Module]) -> Iterator[Tensor]:
    for module in modules:
        with contextlib.suppress(AttributeError):  # The module's __init__ has not finished.
            yield from [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def _vocabularies(modules: list[nn.Module]) -> dict[int, int]:
    """An output layer has as many outputs as an embedding has words."""
    words = {vars(each).get("num_embeddings") for each in modules if is_a(each, nn.Embedding)}
    layers = [vars(each) for each in modules if is_a(each, nn.Linear)]
    shapes = [(layer.get("in_features", 0), layer.get("out_features", 0)) for layer in layers]
    return {width: count for width, count in sorted(shapes) if count in words and count > width}
