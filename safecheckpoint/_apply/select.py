"""Find the blocks of a model to checkpoint.

Every kind of ``where`` becomes a test of a name and a module, and one walk from the top takes the
outermost modules that pass. The default test looks for what makes a model deep: one kind of block
that appears several times in its containers.
"""

from __future__ import annotations

import fnmatch
import inspect
import re
import typing
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Set, ValuesView
from types import UnionType

from torch import Tensor, nn

from .._base.objects import is_a
from .._tiles import find_head
from .._torch.sharding import is_sharded, unwrapped
from .forward import CheckpointedForward, HeadForward

_Rule = type | str | re.Pattern[str] | Callable[..., object]
Where = _Rule | Iterable[_Rule]
_Test = Callable[[str, nn.Module], object]

CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_SHOWN_CANDIDATES = 12


def select(model: nn.Module, where: Where | None, may_be_empty: bool) -> dict[str, nn.Module]:
    """The blocks by name. None of them is inside another, or inside one that is checkpointed."""
    for test in _default_tests(model) if where is None else [_as_test(where, model)]:
        if blocks := dict(_outermost(model, test)):
            return blocks
    if may_be_empty and where in (None, [], ()):
        return {}
    problem = "no repeated blocks" if where is None else f"no submodule that matches {where!r}"
    raise ValueError(f"apply found {problem} in this {type(model).__name__}. {_candidates(model)}")


def select_head(model: nn.Module, head: bool | nn.Module, blocks: Iterable[nn.Module]) -> nn.Module:
    layer = head if isinstance(head, nn.Module) else find_head(model, set(blocks))
    if layer is None:
        raise ValueError(
            f"apply found no output layer in this {type(model).__name__}: outside its blocks, no "
            "linear layer has more outputs than inputs, and it has no embedding. Pass the module "
            "that makes the logits as head, or leave head out."
        )
    name = next((name for name, module in model.named_modules() if module is layer), None)
    if name is None or not _can_be_called(layer):
        raise ValueError(
            f"head must be a submodule of this {type(model).__name__} that can be called, and that "
            f"{type(layer).__name__} is not. Pass the layer that makes the logits, or True."
        )
    if CheckpointedForward.of(layer):
        raise ValueError(
            f"The output layer {name!r} is checkpointed by an earlier apply, so its logits cannot "
            "be deferred. Call remove() on that handle first."
        )
    return layer


def _outermost(model: nn.Module, test: _Test) -> Iterator[tuple[str, nn.Module]]:
    seen: set[int] = set()  # A block that is shared is listed under its first name.
    for name, module in _walk(model, test, ""):
        if id(module) not in seen:
            seen.add(id(module))
            yield name, module


def _walk(parent: nn.Module, test: _Test, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    for key, module in parent.named_children():
        name = prefix + key
        if HeadForward.of(module):
            continue
        if CheckpointedForward.of(module):
            if test(name, module) or any(_walk(module, test, f"{name}.")):
                yield name, module
        elif _can_be_called(module) and test(name, module):
            # If the module already contains checkpointed blocks, list those instead: no nesting.
            existing = list(_walk(module, _is_checkpointed, f"{name}."))
            yield from existing or [(name, module)]
        else:
            yield from _walk(module, test, f"{name}.")


def _is_checkpointed(_name: str, module: nn.Module) -> bool:
    return CheckpointedForward.of(module) is not None


def _can_be_called(module: nn.Module) -> bool:
    return "forward" in vars(module) or _forward_of(module) is not nn.Module.forward


def _forward_of(module: nn.Module) -> object:
    """The ``forward`` of the module's class. A scripted module's class exposes none."""
    return getattr(type(module), "forward", nn.Module.forward)


# ---------------------------------------------------------------- the user's rules


def _as_test(where: Where, model: nn.Module) -> _Test:
    if isinstance(where, type) and issubclass(where, nn.Module):
        return lambda _name, module: isinstance(module, where)
    if isinstance(where, str):
        return lambda name, module: fnmatch.fnmatchcase(name, where) or _is_of_class(module, where)
    if isinstance(where, re.Pattern):
        return lambda name, _module: where.fullmatch(name)
    if isinstance(where, nn.Module):
        # A slice of a Sequential is a new one, which is no part of the model and stands for a list.
        is_slice = isinstance(where, nn.Sequential) and where not in model.modules()
        members = list(where.children()) if is_slice or not _can_be_called(where) else [where]
        return lambda _name, module: any(module is member for member in members)
    if isinstance(where, UnionType):
        return _as_test(typing.get_args(where), model)
    if isinstance(where, (list, tuple, Set, ValuesView, Iterator)):
        tests = [_as_test(rule, model) for rule in where]
        return lambda name, module: any(test(name, module) for test in tests)
    if callable(where) and not isinstance(where, type):
        return _from_predicate(where)
    raise TypeError(
        "where must be a subclass of nn.Module or its name, a name pattern such as 'layers.*', "
        f"a submodule, a predicate, or a list of those, not {where!r}."
    )


def _is_of_class(module: nn.Module, class_name: str) -> bool:
    """Base classes count as they do for a class, since some wrappers make a subclass."""
    return any(kind.__name__ == class_name for kind in type(module).__mro__)


def _from_predicate(predicate: Callable[..., object]) -> _Test:
    try:
        inspect.signature(predicate).bind("module")
    except TypeError:
        return predicate
    return lambda _name, module: predicate(module)


# ---------------------------------------------------------------- the default


def _default_tests(model: nn.Module) -> Iterator[_Test]:
    """Try containers' members first, or an encoder and a decoder of one class would be picked."""
    for parents in (CONTAINERS, nn.Module):
        members = [
            child
            for parent in model.modules()
            if isinstance(parent, parents)
            for child in _children_with_repeats(parent)
        ]
        yield _among_repeated([member for member in members if is_block(member)], model)


def _children_with_repeats(parent: nn.Module) -> Iterable[nn.Module]:
    """``children()`` would list only once a block that a container holds several times."""
    members = parent if isinstance(parent, (nn.ModuleList, nn.Sequential)) else parent.children()
    return map(unwrapped, members)


def _among_repeated(blocks: list[nn.Module], model: nn.Module) -> _Test:
    counts = Counter(map(_kind, blocks))
    repeated = {id(block) for block in blocks if counts[_kind(block)] > 1}
    # A hybrid stack may have a single attention layer among many of another kind.
    for stack in model.modules():
        if isinstance(stack, nn.ModuleList) and _has_repeats(stack):
            repeated.update(map(id, filter(is_block, _children_with_repeats(stack))))

    def is_stage(module: nn.Module) -> bool:
        """Whether the module only holds blocks, like a ResNet stage. Blocks are better regions."""
        weighted = [unwrapped(child) for child in module.children() if _has_parameters(child)]
        if _forward_of(module) is not nn.Sequential.forward:
            # A stage has several lists of repeated blocks. A T5 layer has one list of its parts.
            lists = [child for child in weighted if isinstance(child, nn.ModuleList)]
            return len(lists) == len(weighted) and sum(map(_has_repeats, lists)) > 1
        return bool(weighted) and all(id(child) in repeated for child in weighted)

    return lambda _name, module: id(module) in repeated and not is_stage(module)


def _has_repeats(container: nn.Module) -> bool:
    kinds = [_kind(member) for member in _children_with_repeats(container) if is_block(member)]
    return len(set(kinds)) < len(kinds)


def is_block(module: nn.Module) -> bool:
    """Whether checkpointing the module could save memory. torch's own layers save only inputs."""
    if not (_can_be_called(module) and _has_parameters(module)):
        return False
    is_torchs = str(getattr(_forward_of(module), "__module__", "")).startswith("torch.nn.")
    return not is_torchs or bool(list(module.children()))


def _has_parameters(module: nn.Module) -> bool:
    return any(map(weights_of, module.modules()))


def weights_of(module: nn.Module) -> list[Tensor]:
    """The module's own weights, including plain tensors that FSDP has put in their place."""
    views = [value for value in vars(module).values() if is_a(value, Tensor)]
    return [*module.parameters(recurse=False), *(views if views and is_sharded(module) else [])]


def _kind(module: nn.Module) -> tuple[str, ...]:
    """What two blocks share if they repeat: the class, and for a Sequential its members' too."""
    # By name, because some wrappers make a new class for each module.
    parts = [module, *module] if isinstance(module, nn.Sequential) else [module]
    return tuple(type(part).__name__ for part in parts)


def _candidates(model: nn.Module) -> str:
    names: dict[str, list[str]] = {}
    for name, module in sorted(model.named_modules(), key=lambda item: item[0].count(".")):
        if name and _can_be_called(module):
            names.setdefault(type(module).__name__, []).append(name)
    if not names:
        return "It has no submodules that can be called. Use checkpoint(model, *args)."
    lines = [
        f"  {kind}: {found[0]!r}" + (f" and {len(found) - 1} more" if len(found) > 1 else "")
        for kind, found in names.items()
    ]
    if len(lines) > _SHOWN_CANDIDATES:
        lines[_SHOWN_CANDIDATES:] = ["  ..."]
    return "\n".join(
        ["Pass a class, its name or a name pattern as where. The candidates are:", *lines]
    )
