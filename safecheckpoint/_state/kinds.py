"""What the walk needs to know of a class or a piece of code. Each is worked out only once."""

from __future__ import annotations

import builtins
import dis
import enum
import functools
import sys
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from types import SimpleNamespace as Namespace

import torch
from torch import Tensor, nn

from .._base.objects import is_a
from .._base.parts import CONTAINERS, slots_of
from .._torch.modules import is_compiled, keeps_statistics
from .streams import is_generator

# The types of values that cannot change and hold nothing.
ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, slice, type, ModuleType,
     torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format}
)  # fmt: skip

# torch's objects (FSDP's state, process groups) and the standard library's (loggers, queues) keep
# books of their own, which rewinding would corrupt.
_FOREIGN = {"torch", "safecheckpoint", *sys.stdlib_module_names} - {
    "abc", "argparse", "builtins", "collections", "contextlib", "types", "typing",
}  # fmt: skip
_CALLS = ("forward", "__call__")


class Form(enum.Enum):
    """How the walk looks into a value."""

    TENSOR = enum.auto()
    MODULE = enum.auto()
    CONTAINER = enum.auto()  # a tuple, or one of ``CONTAINERS``
    OBJECT = enum.auto()  # of the program's own
    FUNCTION = enum.auto()
    CELL = enum.auto()
    BOUND = enum.auto()  # a method or a partial
    ARRAY = enum.auto()
    GENERATOR = enum.auto()  # of random numbers
    OPAQUE = enum.auto()

    __hash__ = object.__hash__  # Enum.__hash__ is written in Python, and slow.


@dataclass(eq=False, slots=True)
class Kind:
    """Facts about a class, with no reference to it: its methods may close over a whole model."""

    form: Form
    has_dict: bool
    has_slots: bool
    is_list_of_modules: bool
    keeps_statistics: bool
    is_recurrent: bool
    is_compiled: bool
    # The methods that run when an instance is called, if they have a closure or name global data.
    methods: list[weakref.ref[FunctionType]]


kinds: dict[int, Kind] = {}  # by the id of the class, for as long as that lives


def kind_of(cls: type) -> Kind:
    if (kind := kinds.get(id(cls))) is None:
        form = _form_of(cls)
        is_instance = form in (Form.MODULE, Form.OBJECT)
        kind = kinds[id(cls)] = Kind(
            form,
            bool(cls.__dictoffset__),
            bool(slots_of(cls)),
            issubclass(cls, (nn.ModuleList, nn.ModuleDict, nn.Sequential)),
            keeps_statistics(cls),
            issubclass(cls, nn.RNNBase),
            is_compiled(cls),
            methods_behind(cls, _CALLS) if is_instance else [],
        )
        weakref.finalize(cls, kinds.pop, id(cls), None).atexit = False
    return kind


def _form_of(cls: type) -> Form:
    numpy = sys.modules.get("numpy")
    forms = [
        (issubclass(cls, Tensor), Form.TENSOR),
        (issubclass(cls, nn.Module), Form.MODULE),
        (issubclass(cls, (tuple, *CONTAINERS)), Form.CONTAINER),
        (cls is FunctionType, Form.FUNCTION),
        (cls is CellType, Form.CELL),
        (issubclass(cls, (MethodType, BuiltinMethodType, functools.partial)), Form.BOUND),
        (numpy is not None and cls is numpy.ndarray, Form.ARRAY),
        (is_generator(cls), Form.GENERATOR),
        (is_plain(cls), Form.OBJECT),
    ]
    return next((form for is_it, form in forms if is_it), Form.OPAQUE)


def is_plain(cls: type) -> bool:
    """Whether all of an object's state is in its attributes, and is the program's own."""
    if issubclass(cls, torch.distributions.Distribution):
        return True
    if cls.__new__ is not object.__new__ and not issubclass(cls, Namespace):
        return False
    has_foreign_base = any(is_foreign(base.__module__) for base in cls.__mro__[:-1])
    return cls.__module__ != "builtins" and not has_foreign_base


def is_foreign(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _FOREIGN


def has_own_globals(function: FunctionType) -> bool:
    """Whether the function's globals are the program's: not torch's, ours or the stdlib's."""
    return not is_foreign(function.__globals__.get("__name__"))


@functools.lru_cache(maxsize=4096)
def global_names(code: CodeType) -> tuple[str, ...]:
    """The globals that some code reads or assigns, with the functions that are defined in it."""
    names = [step.argval for step in dis.get_instructions(code) if "_GLOBAL" in step.opname]
    for inner in _inner_code(code):
        names += global_names(inner)
    return tuple(dict.fromkeys(names))


def all_names(code: CodeType) -> set[str]:
    """Every global and attribute name that the code, or a function defined in it, mentions."""
    return set(code.co_names).union(*map(all_names, _inner_code(code)))


def _inner_code(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if type(constant) is CodeType]


def methods_behind(cls: type, names: Iterable[str]) -> list[weakref.ref[FunctionType]]:
    """Some methods, those that they name, and so on; but only those that can lead to state."""
    queue, found = list(names), {}
    for name in queue:
        for base in cls.__mro__:
            member = vars(base).get(name)
            member = member.fget if type(member) is property else member
            method = member.__func__ if is_a(member, (staticmethod, classmethod)) else member
            while type(method) is FunctionType and method not in found:
                if has_own_globals(method):
                    queue += sorted(all_names(method.__code__).difference(queue, ["__init__"]))
                found[method] = has_own_globals(method) and _leads_to_state(method, set())
                method = vars(method).get("__wrapped__")
    return [weakref.ref(method) for method, is_wanted in found.items() if is_wanted]


def _leads_to_state(function: FunctionType, seen: set[FunctionType]) -> bool:
    seen.add(function)
    if set(function.__code__.co_freevars) - {"__class__"} or any(
        type(value) not in ATOMS for value in function.__defaults__ or ()
    ):
        return True
    namespace = function.__globals__
    for name in global_names(function.__code__):
        value = namespace.get(name, vars(builtins).get(name))
        if type(value) is FunctionType:
            is_new_helper = value.__globals__ is namespace and value not in seen
            if is_new_helper and _leads_to_state(value, seen):
                return True
        elif not is_a(value, (type, ModuleType, BuiltinMethodType)):
            return True
    return False
