"""Choose what to do with each module of a model, the first time that the model is called.

The choices are kept here, and not on the modules. A copy of a module's ``__dict__`` would take them
along, bound to the original, and so would a pickle.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from .._apply.forward import Forward
from .._apply.select import CONTAINERS, is_block, select, weights_of
from .._base.memory import return_freed_blocks
from .._base.objects import instances_of
from .._base.tensors import tensors_in
from .._patch.adapters import kv_cache
from .._tiles import find_head, find_mlp_layers, vocabularies_of
from .._torch.modes import unobserved
from .._torch.modules import has_compiled_call, is_scripted
from .forwards import FittedBlock, FittedHead, FittedMlp, FittedModel, Lent
from .notice import Account


@dataclass(eq=False, slots=True)
class Choice:
    """What is done at the calls of one module."""

    reference: weakref.ref[nn.Module]  # Drops this entry when the module dies.
    is_trained: bool = False  # If False, the module was examined only for its logits.
    forward: Lent | None = None
    account: Account | None = None  # set only for a whole model
    may_make_cache: bool = False
    blocks: list[Lent] | None = None  # the blocks inside the module, once it has run compiled

    def is_plain(self, module: nn.Module) -> bool:
        is_chosen = self.forward or self.account or self.may_make_cache
        return not (is_chosen or has_compiled_call(module))


choices: dict[int, Choice] = {}  # by the id of the module
_lock = threading.RLock()


def meet(module: nn.Module, arguments: object) -> None:
    """Look at a module that is new, or that has run only without gradients so far."""
    with _lock, unobserved():
        # A module with no new weights is a loss, an activation, or a slice of a known model.
        if all(_is_trained(part) or not weights_of(part) for part in module.modules()):
            _choice_for(module).is_trained = True
        elif torch.is_grad_enabled() and any(
            each.requires_grad for each in _tensors_of(module, arguments)
        ):
            _fit(_stack_around(module) or module)
        elif id(module) not in choices:  # a teacher, or a model that is evaluated before training
            for part in module.modules():
                _choice_for(part)
            blocks = _blocks_of(module)
            if blocks or vocabularies_of(module):
                account = _choice_for(module).account = Account(module, {})
                if vocabularies_of(module):
                    _defer_logits(module, blocks, account)


def copy_choice(module: nn.Module, replica: nn.Module) -> None:
    """``nn.DataParallel``'s replicas have no parameters by which to be found."""
    if (choice := choices.get(id(module))) is not None:
        copy = _choice_for(replica)
        copy.is_trained = choice.is_trained
        if (forward := choice.forward) is not None:
            copy.forward = type(forward)(replica, forward.account)


def blocks_inside(module: nn.Module, choice: Choice) -> list[Lent]:
    if choice.blocks is None:
        found = [choices.get(id(part)) for part in module.modules()]
        forwards = [each.forward for each in found if each is not None]
        choice.blocks = [each for each in forwards if isinstance(each, FittedBlock)]
    return choice.blocks


def _is_trained(module: nn.Module) -> bool:
    return (choice := choices.get(id(module))) is not None and choice.is_trained


def _choice_for(module: nn.Module) -> Choice:
    if (key := id(module)) not in choices:
        choices[key] = Choice(weakref.ref(module, functools.partial(choices.pop, key)))
    return choices[key]


def _tensors_of(module: nn.Module, arguments: object) -> Iterator[torch.Tensor]:
    """The weights and the arguments: a frozen network saves activations if its input needs grad."""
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
    account = Account(model, blocks)
    for part in model.modules():
        choice = _choice_for(part)
        choice.is_trained, choice.account, choice.blocks = True, None, None
        choice.may_make_cache = kv_cache.may_make_cache(part)
    _defer_logits(model, blocks, account)
    for block in blocks.values():
        _choose(FittedBlock, block, account)
        for layer in find_mlp_layers(block):
            _choose(FittedMlp, layer, account)
    if (blocks or account.head) and all(each.is_cpu for each in model.parameters()):
        return_freed_blocks()
    # A lone layer, such as an embedding that the program calls itself, is not worth a notice.
    # Nor is a parametrization, which torch calls as it registers it.
    has_layers = any(True for _ in model.children()) and not isinstance(model, ParametrizationList)
    if blocks or account.head is not None or has_layers:
        _choice_for(model).account = account
        account.begin_training()


def _blocks_of(model: nn.Module) -> dict[str, nn.Module]:
    return select(model, None, may_be_empty=True)


def _defer_logits(model: nn.Module, blocks: dict[str, nn.Module], account: Account) -> None:
    if (head := _head_of(model, blocks)) is not None:
        name = next(name for name, part in model.named_modules() if part is head)
        if _choose(FittedHead, head, account):
            account.head = name or type(head).__name__
    elif vocabularies_of(model) and blocks:
        _choose(FittedModel, model, account)


def _head_of(model: nn.Module, blocks: dict[str, nn.Module]) -> nn.Module | None:
    """The layer that makes the logits, if the model seems to have any.

    The widest layer counts only if it is the last, or has an output for each word of an embedding.
    """
    if (layer := find_head(model, set(blocks.values()))) is None:
        return None
    *_, last = (part for part in model.modules() if weights_of(part) or part is layer)
    outputs = getattr(layer, "out_features", None)
    return layer if last in layer.modules() or outputs in vocabularies_of(model) else None


def _choose(kind: type[Lent], module: nn.Module, account: Account) -> bool:
    """Give the module a stand-in ``forward``, unless it is TorchScript or ``apply`` gave it one."""
    if is_scripted(module):
        if kind is FittedBlock:
            account.note_kept(module, "it is TorchScript")
        return False
    if Forward.of(module) is not None:
        if kind is FittedBlock:
            account.note_checkpointed_already(module)
        return False
    _choice_for(module).forward = kind(module, account)
    return True
