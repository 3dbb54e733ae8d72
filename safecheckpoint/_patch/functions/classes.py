"""Which Functions are covered, and what the report says of the others.

A covered class gets an ``apply`` of its own for as long as the patch is on, so every other Function
runs at its usual speed. A checkpoint that is not covered is detected when its backward calls
``backward()`` or ``grad()``.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch.autograd import Function
from torch.autograd.function import FunctionCtx

from ... import _report
from ..._base.errors import Site
from ..._route import Engine, engine_for, routing, why_original
from ..._state import is_recomputing
from ..._torch.compiler import is_tracing, never_compiled
from ..._torch.engine import ENGINE_ENTRY, current_node, function_of
from ..._torch.modes import active_transform
from ..._torch.stock import stock_module
from ..edits import assign
from .arguments import with_a_gradient, with_own_activations
from .audited import run_audited
from .passes import SEEN, run_covered, site_via
from .plain import NotPlain, run_plain
from .sources import telling_sources

F = TypeVar("F", bound=type[Function])
_Apply = Callable[..., object]


@dataclass(slots=True)
class Choices:
    """The Functions to cover or leave alone regardless of their names. These outlast the patch."""

    classes: weakref.WeakSet[type[Function]] = field(default_factory=weakref.WeakSet)
    # The names from the command line, each with what to call when a class has it.
    names: Mapping[str, Callable[[], object]] = field(default_factory=dict)
    # Why a package's Functions are left alone, by the package's name.
    packages: Mapping[str, str] = field(default_factory=dict)
    # How messages name the owner of a package's Functions, by the package's name.
    owners: Mapping[str, str] = field(default_factory=dict)


choices = Choices()
_is_installed = False


def cover(cls: F) -> F:
    """Have the patch rewind and check an autograd Function that runs a callable twice.

    That happens by itself if the class has "checkpoint" in its name and takes the callable first.
    Here the name does not matter, and the first positional argument that is callable is taken. It
    has an effect only while ``patch()`` is on. Returns ``cls``, so that it can be a decorator.

    Example::

        @safecheckpoint.cover
        class Recompute(torch.autograd.Function): ...
    """
    if not (isinstance(cls, type) and issubclass(cls, Function)) or cls is Function:
        raise TypeError(
            f"cover needs a subclass of torch.autograd.Function, but got {cls!r}. Pass the class "
            "itself, and not its apply or a function that calls it."
        )
    choices.classes.add(cls)
    if _is_installed:
        _hook(cls)
    return cls


def install(undo: ExitStack) -> None:
    """Hook the classes that exist, and those that come later."""
    global _is_installed

    def init_subclass(cls: type[Function], /, **kwargs: object) -> None:
        super(Function, cls).__init_subclass__(**kwargs)
        _consider(cls)

    undo.callback(_uninstall)
    _is_installed = True
    assign(undo, Function, "__init_subclass__", classmethod(init_subclass))
    assign(undo, torch.autograd, ENGINE_ENTRY, _noting(getattr(torch.autograd, ENGINE_ENTRY)))
    mark = telling_sources(FunctionCtx.mark_non_differentiable)
    assign(undo, FunctionCtx, "mark_non_differentiable", mark)
    for cls in _subclasses(Function):
        _consider(cls)


def _uninstall() -> None:
    """Unhook every class. They are found again, as a list would keep temporary ones alive."""
    global _is_installed
    _is_installed = False
    for cls in _subclasses(Function):
        if isinstance(found := vars(cls).get("apply"), _Hook):
            del cls.apply
            if found.before is not None:
                cls.apply = found.before  # type: ignore[method-assign]


def _subclasses(cls: type[Function]) -> Iterator[type[Function]]:
    for subclass in type.__subclasses__(cls):
        yield subclass
        yield from _subclasses(subclass)


def _consider(cls: type[Function]) -> None:
    full_name = f".{cls.__module__}.{cls.__qualname__}"
    for name, on_match in choices.names.items():
        if full_name.endswith(f".{name}"):
            choices.classes.add(cls)
            on_match()
    if cls in choices.classes or ("checkpoint" in cls.__name__.lower() and not _exemption(cls)):
        _hook(cls)


def _exemption(cls: type[Function]) -> str | None:
    packages = (base.__module__.partition(".")[0] for base in cls.__mro__)
    return next(filter(None, map(choices.packages.get, packages)), None)


def _has_another_entry(cls: type[Function]) -> bool:
    """Whether the class needs no hook: torch's CheckpointFunction has an adapter, or it is ours."""
    is_torchs = (cls.__module__, cls.__name__) == (stock_module.__name__, "CheckpointFunction")
    return is_torchs or cls.__module__.startswith("safecheckpoint.")


class _Hook(classmethod):
    before: Any  # the class's own ``apply``, or None if it inherits that


def _hook(owner: type[Function]) -> None:
    """Cover a class until the patch is turned off."""
    before = vars(owner).get("apply")
    if isinstance(before, _Hook) or _has_another_entry(owner):
        return

    @never_compiled
    def apply(cls: type[Function], /, *args: object, **kwargs: object) -> object:
        parent: Any = super(owner, cls)  # type: ignore[arg-type]
        original = parent.apply if before is None else before.__get__(None, cls)
        original = functools.partial(original, **kwargs)
        # A subclass has a hook of its own if it is to be covered.
        return _apply(cls, original, args, bool(kwargs)) if cls is owner else original(*args)

    owner.apply = hooked = _Hook(apply)  # type: ignore[assignment, method-assign]
    hooked.before = before


def _apply(cls: type[Function], original: _Apply, args: Any, has_keywords: bool) -> object:
    position = next((index for index, arg in enumerate(args) if callable(arg)), None)
    engine = engine_for(use_reentrant=True)
    is_left = engine is Engine.ORIGINAL and not routing.is_auditing
    is_off = not (_is_installed and torch.is_grad_enabled()) or is_left
    if is_off or position is None or (position and cls not in choices.classes):
        return original(*args)
    if is_tracing() or active_transform():
        return original(*args)
    if engine is Engine.PLAIN and not has_keywords:
        # If the call cannot be run plainly, the checked recompute below is the closest substitute.
        with suppress(NotPlain):
            return run_plain(cls, args, position)
    site = site_via(cls.__name__, function := args[position])
    given = [*args[:position], *args[position + 1 :]]

    def library(stand_in: _Apply, *others: object) -> object:
        return original(*others[:position], stand_in, *others[position:])

    if routing.is_auditing:
        owner = choices.owners.get(cls.__module__.partition(".")[0], f"the Function {cls.__name__}")
        return run_audited(owner, library, site, function, given)
    # A keyword argument may be the one that needs a gradient.
    if (others := given if has_keywords else with_a_gradient(site, function, given)) is None:
        return original(*args)
    return run_covered(library, site, function, with_own_activations(others), position)


def _noting(run_backward: _Apply) -> _Apply:
    """Wrap the function through which ``backward()`` and ``grad()`` call torch's engine."""

    @functools.wraps(run_backward)
    def run(*args: object, **kwargs: object) -> object:
        cls = function_of(node := current_node())
        # If a region is being recomputed, this backward call comes from the region's code. The
        # Function has only unpacked a saved tensor, so it is not reported.
        if cls and not (SEEN in node.metadata or _has_another_entry(cls) or is_recomputing()):
            code = getattr(inspect.unwrap(cls.backward), "__code__", None)
            file, line = (code.co_filename, code.co_firstlineno) if code else (cls.__module__, 0)
            _report.note_left_alone(Site(file, line, cls.__name__), _why_left_alone(cls))
        return run_backward(*args, **kwargs)

    return run


def _why_left_alone(cls: type[Function]) -> str:
    if engine_for(use_reentrant=True) is Engine.ORIGINAL and not routing.is_auditing:
        return why_original()
    if cls in choices.classes:
        return "it was given no callable, or called none, or its apply was bound before the patch"
    opt_in = f"opt in with safecheckpoint.cover({cls.__name__}) or run --cover {cls.__name__}"
    if reason := _exemption(cls):
        return reason
    if isinstance(vars(cls).get("apply"), _Hook):
        return (
            "it called no callable that was its first argument, or its apply was bound before the "
            f"patch. If a later argument is the callable, {opt_in}"
        )
    return f"it calls backward or grad there. If it runs a callable argument twice, {opt_in}"
