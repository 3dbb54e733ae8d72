"""``run --fit``: ``apply(model, head=True)`` and tiled MLPs, for an unchanged program's models.

A model shows itself by being called, so ``nn.Module.__call__`` looks at each module that it has not
met. A global forward hook would be too late, as torch has read ``forward`` by then.
"""

from __future__ import annotations

import collections
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from .._base.memory import return_freed_blocks
from .._base.objects import instances_of
from .._base.tensors import tensors_in
from .._patch import edits
from .._report import printable
from .._tiles import find_head, find_mlp_layers, vocabularies_of
from .._torch.compiler import is_tracing, never_compiled, starts_no_graph
from .._torch.engine import current_backward_id
from .._torch.modes import unobserved
from .._torch.modules import has_users_forward_hook, is_scripted
from .forward import CheckpointedForward, Forward, HeadForward, MlpForward, ModelForward
from .select import CONTAINERS, is_block, select, weights_of

_DEFERS = "defers the logits of"

_met = WeakIdKeyDictionary()  # the modules that have been looked at for training
_evaluated = WeakIdKeyDictionary()  # those that have been looked at only for their logits
_said: set[str] = set()
_lock = threading.RLock()


def install(undo: ExitStack) -> None:
    call: Callable[..., object] = nn.Module.__call__

    @starts_no_graph
    @functools.wraps(call)
    def fit_and_call(self: nn.Module, /, *args: object, **kwargs: object) -> object:
        if not torch.compiler.is_compiling():
            _meet(self, (args, kwargs))
        return call(self, *args, **kwargs)

    edits.assign(undo, nn.Module, "__call__", fit_and_call)


def has_found_a_head() -> bool:
    return any(_DEFERS in line for line in _said)


def has_found_a_model() -> bool:
    return bool(_said)


@never_compiled
def _meet(module: nn.Module, arguments: object) -> None:
    # A recompute must run as its forward did.
    if module in _met or is_tracing() or current_backward_id() != -1:
        return
    if not torch.is_grad_enabled() and module in _evaluated:
        return
    with _lock, unobserved():
        # One without weights of its own is a loss, an activation, or a slice of a model.
        if all(part in _met or not weights_of(part) for part in module.modules()):
            _met[module] = True
        elif torch.is_grad_enabled() and any(
            each.requires_grad for each in _tensors_of(module, arguments)
        ):
            _fit(_stack_around(module) or module)
        elif module not in _evaluated:  # a teacher, or a model that is evaluated before training
            _evaluated.update(dict.fromkeys(module.modules(), True))
            if vocabularies_of(module):
                _defer_logits(module, _blocks_of(module))


def _tensors_of(module: nn.Module, arguments: object) -> Iterator[torch.Tensor]:
    """A frozen network that gradients flow through saves activations too."""
    yield from (weight for part in module.modules() for weight in weights_of(part))
    yield from tensors_in(arguments)


def _stack_around(module: nn.Module) -> nn.Module | None:
    """The container of a block that the program calls itself, as a ``training_step`` may."""
    containers = instances_of(*CONTAINERS) if is_block(module) else []
    for container in containers:
        is_member = any(module is member for member in container.children())
        if is_member and any(module is block for block in _blocks_of(container).values()):
            return container
    return None


def _fit(model: nn.Module) -> None:
    blocks = _blocks_of(model)
    head = _defer_logits(model, blocks)
    _met.update(dict.fromkeys(model.modules(), True))
    for block in blocks.values():
        _install(CheckpointedForward, block)
        for layer in find_mlp_layers(block):
            _install(MlpForward, layer)
    if (blocks or head is not None) and all(each.is_cpu for each in model.parameters()):
        return_freed_blocks()
    # A lone layer, such as an embedding that the program calls itself, is not worth a line.
    if blocks or head is not None or list(model.children()):
        _say(model, blocks, head)


def _blocks_of(model: nn.Module) -> dict[str, nn.Module]:
    """TorchScript saves other tensors once it has been optimised, and so cannot be recomputed."""
    return {
        name: block
        for name, block in select(model, None, may_be_empty=True).items()
        if not any(is_scripted(part) for part in block.modules())
    }


def _defer_logits(model: nn.Module, blocks: dict[str, nn.Module]) -> nn.Module | None:
    """Returns the output layer, if there is one."""
    if (head := _head_of(model, blocks)) is not None:
        _install(HeadForward, head)
    elif vocabularies_of(model) and blocks and not is_scripted(model):
        _install(ModelForward, model)
    return head


def _head_of(model: nn.Module, blocks: dict[str, nn.Module]) -> nn.Module | None:
    """Nobody has said that this model has logits. So its widest layer counts only if that is the
    last, or has an output for each word of an embedding."""
    if (layer := find_head(model, set(blocks.values()))) is None:
        return None
    *_, last = (part for part in model.modules() if weights_of(part) or part is layer)
    outputs = getattr(layer, "out_features", None)
    is_head = last in layer.modules() or outputs in vocabularies_of(model)
    return layer if is_head and not CheckpointedForward.of(layer) else None


def _install(kind: type[Forward], module: nn.Module) -> None:
    if Forward.of(module) is None:  # Else the program has called apply itself.
        kind.install(module).hide(on_removal=_forget_modules)


def _forget_modules() -> None:
    _met.clear()
    _evaluated.clear()


def _say(model: nn.Module, blocks: dict[str, nn.Module], head: nn.Module | None) -> None:
    kinds = collections.Counter(type(block).__name__ for block in blocks.values())
    counted = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
    done = [f"checkpoints {counted}" if blocks else "finds no repeated blocks to checkpoint"]
    if head is None:
        done.append(
            "finds no output layer" if ModelForward.of(model) else "finds no logits to defer"
        )
    else:
        name = next(name for name, part in model.named_modules() if part is head)
        done.append(f"{_DEFERS} {name or 'it'}")
    line = f"safecheckpoint: in {type(model).__name__}, --fit {' and '.join(done)}."
    if not blocks and head is None:
        line += " Name its parts with safecheckpoint.apply(model, where=...)."
    if _has_inner_hooks(blocks.values()):
        line += " Forward hooks inside those blocks will run again in the backward."
    if line not in _said:  # A program may copy its model in every step.
        _said.add(line)
        sys.stderr.write(printable(line) + "\n")


def _has_inner_hooks(blocks: Iterable[nn.Module]) -> bool:
    inner = (part for block in blocks for child in block.children() for part in child.modules())
    return any(map(has_users_forward_hook, inner))
