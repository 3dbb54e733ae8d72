"""Where one call keeps its state: the modules and objects that it uses, and its constant tensors.

Lists and objects that a closure or a global merely names are left out, as in a rewind. They hold
logs and counts of calls, and are no part of the model.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType, MethodType

from torch import nn

from .._base.objects import is_a
from .._base.parts import CONTAINERS
from .._state import Names, Searcher, is_plain
from .._torch.modules import children_of, has_users_forward_hook, parameters_of

_OBJECTS_DEEP = 2  # as in trainer.model
_CALLS = frozenset({"forward", "__call__"})


class Places:
    def __init__(
        self, function: object, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        """Call this unobserved."""
        while isinstance(function, functools.partial):
            args, kwargs = (*function.args, *args), {**function.keywords, **kwargs}
            function = function.func
        given = {f"argument {number}": value for number, value in enumerate(args, 1)}
        given |= {f"argument {key!r}": value for key, value in kwargs.items()}
        owner = function.__self__ if type(function) is MethodType else function
        searcher = Searcher()
        for name, value in {"the function": function, **given}.items():
            searcher.search(value, name, _OBJECTS_DEEP, 0)

        # The outermost modules, each with the attributes that the call takes from it.
        self._roots = list(searcher.roots.values())
        if type(function) is MethodType and function.__name__ in _CALLS and is_a(owner, nn.Module):
            self._roots.append((owner, None))
        self._lists = [[module for module, _ in group] for group in searcher.groups]
        # Each module, object or container whose parts are state, with its name in a finding.
        self.owners: dict[int, tuple[str, object]] = {}
        for module in self._modules():
            self.owners[id(module)] = type(module).__name__, module
        for name, value in {"": owner, **given}.items():
            if is_a(value, CONTAINERS):
                self.owners[id(value)] = name, value
            elif type(value) is not FunctionType and is_plain(type(value)):
                self.owners[id(value)] = type(value).__name__, value
        # A library may offload an argument, so none is held.
        self.tensors = [
            (found.name, weakref.ref(found.tensor))
            for found in searcher.tensors.values()
            if not found.tensor.requires_grad
        ]
        self._trained = [f.name for f in searcher.tensors.values() if f.tensor.requires_grad]

    def _modules(self) -> Iterator[nn.Module]:
        for root, names in self._roots:
            yield root
            for child in _children_among(root, names):
                yield from child.modules()
        for members in self._lists:
            for member in members:
                yield from member.modules()

    def hooked(self) -> str | None:
        """Name a module whose forward hook may collect features."""
        hooked = filter(has_users_forward_hook, self._modules())
        return next((type(module).__name__ for module in hooked), None)

    def surely_trained(self) -> str | None:
        """Name something that needs a gradient, and that the call can be taken to use."""
        names = [_trained_in(root, names) for root, names in self._roots]
        names += map(_trained_in_each, self._lists)
        return next(filter(None, [*names, *self._trained]), None)


def _children_among(module: nn.Module, names: Names) -> list[nn.Module]:
    children = children_of(module).items()
    return [c for name, c in children if c is not None and (names is None or name in names)]


def _trained_in(module: nn.Module, names: Names = None) -> str | None:
    if isinstance(module, (nn.ModuleList, nn.ModuleDict)):
        return _trained_in_each(_children_among(module, None))
    for name, parameter in parameters_of(module).items():
        if parameter is not None and parameter.requires_grad and (names is None or name in names):
            return f"{type(module).__name__}.{name}"
    children = _children_among(module, names)
    if names is None:  # It is called as a whole, and so runs all the members of its lists.
        children = [m for child in children for m in child.modules() if parameters_of(m)]
    return next(filter(None, map(_trained_in, children)), None)


def _trained_in_each(members: Sequence[nn.Module]) -> str | None:
    """The call may pick any one of these by its index, such as a frozen one."""
    names = list(map(_trained_in, members))
    return names[0] if names and all(names) else None
