"""Where one call keeps its state: the modules and objects that it uses, and its constant tensors.

Lists and objects that a closure or a global merely names are left out. They hold logs and counts of
calls, and are no part of the model.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Container, Iterator, Mapping, Sequence
from types import FunctionType, MethodType

from torch import nn

from .._base.objects import is_a
from .._base.parts import CONTAINERS, parts
from .._state import Record, Role, is_plain
from .._state.kinds import all_names
from .._state.names import Names
from .._torch.modules import children_of, has_users_forward_hook, parameters_of

_CALLS = frozenset({"forward", "__call__"})


class Places:
    def __init__(
        self, function: object, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        """Call this inside ``unobserved()``."""
        while isinstance(function, functools.partial):
            args, kwargs = (*function.args, *args), {**function.keywords, **kwargs}
            function = function.func
        given = {f"argument {number}": value for number, value in enumerate(args, 1)}
        given |= {f"argument {key!r}": value for key, value in kwargs.items()}
        owner = function.__self__ if type(function) is MethodType else function
        (record := Record()).add((value, Role.NAMED) for value in (function, *given.values()))

        # The attributes that the function's code mentions; None if it runs a module as a whole.
        has_code = is_a(function, (FunctionType, MethodType))
        code = getattr(function, "__code__", None) if has_code else None
        is_whole = code is None or (is_a(owner, nn.Module) and code.co_name in _CALLS)
        self._names = None if code is None or is_whole else all_names(code)
        roots = [part.source for part in record.parts if not part.notes.is_own]
        self._roots = list(self._outermost(roots))
        # Each module, object or container whose parts are state, with its name in a finding.
        self.owners: dict[int, tuple[str, object]] = {}
        for module in self._modules():
            self.owners[id(module)] = type(module).__name__, module
        for name, value in {"": owner, **given}.items():
            if is_a(value, CONTAINERS):
                self.owners[id(value)] = name, value
            elif type(value) is not FunctionType and is_plain(type(value)):
                self.owners[id(value)] = type(value).__name__, value
        own = [t for part in record.parts if part.notes.is_own for t in part.reach.tensors]
        names = Names(record, {id(value): name for name, value in given.items()})
        tensors = [(names.of_tensor(id(t), False), t) for t in own]
        # A library may offload an argument, so none is held.
        self.tensors = [(name, weakref.ref(t)) for name, t in tensors if not t.requires_grad]
        self._trained = [name for name, tensor in tensors if tensor.requires_grad]

    def _outermost(self, values: Sequence[object]) -> Iterator[nn.Module]:
        """The modules among some values, in a long list, or in an object such as a trainer."""
        for value in values:
            if is_a(value, nn.Module):
                yield value
            elif is_a(value, (tuple, *CONTAINERS)):
                yield nn.ModuleList(member for _, member in parts(value))  # type: ignore[misc]
            else:
                wanted = [part for key, part in parts(value) if self._is_named(key)]
                yield from (part for part in wanted if is_a(part, nn.Module))

    def _is_named(self, key: object) -> bool:
        return self._names is None or key in self._names

    def _taken_from(self, module: nn.Module) -> Container[str] | None:
        """The children and weights that the code names. If it names none, it calls the module."""
        own = {*children_of(module), *parameters_of(module)}
        return None if self._names is None else own & self._names or None

    def _modules(self) -> Iterator[nn.Module]:
        for root in self._roots:
            yield root
            for child in _children_among(root, self._taken_from(root)):
                yield from child.modules()

    def hooked(self) -> str | None:
        """Name a module whose forward hook may collect features."""
        hooked = filter(has_users_forward_hook, self._modules())
        return next((type(module).__name__ for module in hooked), None)

    def surely_trained(self) -> str | None:
        """Name something that needs a gradient, and that the call can be taken to use."""
        names = [_trained_in(root, self._taken_from(root)) for root in self._roots]
        return next(filter(None, [*names, *self._trained]), None)


def _children_among(module: nn.Module, names: Container[str] | None) -> list[nn.Module]:
    children = children_of(module).items()
    return [c for name, c in children if c is not None and (names is None or name in names)]


def _trained_in(module: nn.Module, names: Container[str] | None = None) -> str | None:
    if isinstance(module, (nn.ModuleList, nn.ModuleDict)):
        return _trained_in_each(_children_among(module, None))
    for name, parameter in parameters_of(module).items():
        if parameter is not None and parameter.requires_grad and (names is None or name in names):
            return f"{type(module).__name__}.{name}"
    children = _children_among(module, names)
    if names is None:  # The module is called as a whole, so every member of its lists runs.
        children = [m for child in children for m in child.modules() if parameters_of(m)]
    return next(filter(None, map(_trained_in, children)), None)


def _trained_in_each(members: Sequence[nn.Module]) -> str | None:
    """Name a trained weight only if every member has one: ``layers[i]`` may pick a frozen one."""
    names = list(map(_trained_in, members))
    return names[0] if names and all(names) else None
