"""The stackless executor: one loop over a heap stack of generators.

Two kinds of generator alternate on the stack. A user's backward yields a request. The plan for
that request yields the nodes whose backwards must run, and so on down.
"""

from __future__ import annotations

from collections.abc import Generator, Sequence
from types import GeneratorType
from typing import Any

import torch

from .._base.errors import shorten_traceback
from .._torch.modes import set_grad_enabled
from . import _guard, _requests
from ._limits import check_depth
from ._pieces import carry_out
from ._plan import make_plan
from ._requests import Request


class _Level:
    """One running backward, and the plan of the request that it is waiting for."""

    __slots__ = ("backward", "grad_enabled", "gradients", "node", "plan", "unyielded")

    def __init__(self, node: Any, gradients: Sequence[Any], grad_enabled: bool) -> None:
        self.node, self.grad_enabled = node, grad_enabled
        self.unyielded: list[Request] = []
        self.gradients = gradients
        self.backward: Generator[Any, Any, Any] | None = None
        self.plan: Generator[tuple[Any, Any], Any, Any] | None = None

    def resume(self, value: Any, error: BaseException | None) -> Any:
        """Run the user's backward to its next yield. Raises StopIteration with its result."""
        if self.backward is None:
            if error is not None:
                raise error
            gradients, self.gradients = self.gradients, ()
            result = self.node.reentrant_start(gradients)
            if not isinstance(result, GeneratorType):
                raise StopIteration(result)
            self.backward = result
        return self.backward.send(value) if error is None else self.backward.throw(error)


def execute(node: Any, gradients: Sequence[Any]) -> Any:
    """Run a node's backward, and every nested one that can be flattened, to the end."""
    was_enabled, outer_requests = torch.is_grad_enabled(), _requests.thread.unyielded
    base = _guard.thread.depth
    stack = [_Level(node, gradients, was_enabled)]
    value: Any = None
    error: BaseException | None = None
    try:
        while stack:
            # Two loops, so that Ctrl-C between two steps is caught like one inside a step.
            try:
                while stack:
                    thrown, error = error, None
                    value = _step(stack, base, value, thrown)
            except BaseException as raised:
                shorten_traceback(raised)
                value, error = None, raised
        if error is not None:
            raise error
        return value
    finally:
        error = thrown = None
        _guard.thread.depth, _requests.thread.unyielded = base, outer_requests
        set_grad_enabled(was_enabled)


def _step(stack: list[_Level], base: int, value: Any, error: BaseException | None) -> Any:
    """Resume the top of the stack with a value or an error, and return the next value."""
    level = stack[-1]
    _guard.thread.depth = depth = base + len(stack) - 1
    if level.plan is not None:
        return _step_plan(stack, level, value, error)

    _requests.thread.unyielded = level.unyielded
    set_grad_enabled(level.grad_enabled)
    try:
        request = level.resume(value, error)
    except StopIteration as stop:
        stack.pop()
        if level.unyielded:
            raise RuntimeError(
                f"The backward of {_name(level)} made a request and never yielded it, so nothing "
                "was computed. Write `yield reentrant.backward(...)` or `... = yield "
                "reentrant.grad(...)`, and call helpers that do so with `yield from`."
            ) from None
        return stop.value
    except BaseException:
        stack.pop()
        raise
    finally:
        _requests.thread.unyielded = None
    level.grad_enabled = torch.is_grad_enabled()

    if not isinstance(request, Request):
        raise TypeError(
            f"The backward of {_name(level)} yielded a {type(request).__name__}. Yield only "
            "reentrant.grad(...) or reentrant.backward(...), `yield from` a helper, and `return` "
            "the gradients."
        )
    if request in level.unyielded:
        level.unyielded.remove(request)
    check_depth(depth + 1, level.node)
    plan = make_plan(request)
    if plan is None:
        run = _guard.run_nested if request.meets_stops else _guard.run_here
        return request.answer(run(request.run, request.outputs, request.gradients))
    level.plan = carry_out(request, plan)
    return None


def _step_plan(stack: list[_Level], level: _Level, value: Any, error: BaseException | None) -> Any:
    plan, level.plan = level.plan, None
    assert plan is not None
    try:
        node, gradients = plan.send(value) if error is None else plan.throw(error)
    except StopIteration as stop:
        return stop.value
    level.plan = plan
    stack.append(_Level(node, gradients, grad_enabled=False))
    return None


def _name(level: _Level) -> str:
    return type(level.node).__name__.removesuffix("Backward")
