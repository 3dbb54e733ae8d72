"""The executor's loop, over a stack that is a list and so can grow as far as memory allows.

Each entry is a *level*: one running backward. Two generators alternate there. The user's backward
yields a request. The plan for that request yields its stops, and each stop becomes a new level on
top. A level's result goes back into the plan below it, and the plan's answer goes back into the
backward that asked. An exception travels the same way, so every ``finally`` on the way runs.
"""

from __future__ import annotations

from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import dataclass
from types import GeneratorType

import torch

from ..._base.errors import shorten_traceback
from ..._torch.modes import set_grad_enabled
from .. import _requests
from .._guard import nesting
from .._limits import check_depth, function_name
from .._requests import Request
from .node import GeneratorNode, Gradients
from .run import RunningPlan, carry_out
from .schedule import make_plan


@dataclass(slots=True, eq=False)
class _Level:
    """One running backward, and the plan of the request that it is waiting for."""

    # The node whose backward this is.
    node: GeneratorNode
    # The backward's arguments, until it starts.
    gradients: Gradients
    # The backward's own grad mode, which the levels above it must not change.
    grad_enabled: bool
    # The requests that it has made and not yielded yet. One that is left at its end is a mistake.
    unyielded: list[Request]
    # The user's generator, once it has started.
    backward: Generator[object, object, object] | None = None
    # Set while the backward waits for a request that has a plan.
    plan: RunningPlan | None = None

    def resume(self, value: object, error: BaseException | None) -> object:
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


def _is_suspended(generator: object) -> bool:
    return isinstance(generator, GeneratorType) and generator.gi_frame is not None


def execute(node: GeneratorNode, gradients: Gradients) -> object:
    """Run a node's backward, and every backward nested in it, to the end."""
    was_enabled, outer_requests = torch.is_grad_enabled(), _requests.thread.unyielded
    outer_depth = nesting.thread.depth
    stack = [_Level(node, gradients, was_enabled, [])]
    value: object = None
    error: BaseException | None = None
    try:
        while stack:
            # The inner loop is inside the try, so a Ctrl-C that arrives between two steps is
            # thrown into the waiting generators too.
            try:
                while stack:
                    thrown, error = error, None
                    value = _step(stack, outer_depth, value, thrown)
            except BaseException as raised:
                shorten_traceback(raised)
                value, error = None, raised
        if error is not None:
            raise error
        return value
    finally:
        error = thrown = None  # The traceback holds this frame, which must not hold the error.
        try:
            if stack:  # A Ctrl-C arrived while the loop was catching another error.
                _close(stack)
        finally:
            nesting.thread.depth, _requests.thread.unyielded = outer_depth, outer_requests
            set_grad_enabled(was_enabled)


def _close(stack: list[_Level]) -> None:
    """End every generator, the innermost first.

    The collector would end them at some later moment, and swallow a Ctrl-C that came just then.
    """
    with ExitStack() as closing:
        for level in stack:
            for generator in filter(None, (level.backward, level.plan)):
                closing.callback(generator.close)


def _step(
    stack: list[_Level], outer_depth: int, value: object, error: BaseException | None
) -> object:
    """Resume the top of the stack with a value or an error, and return the next value."""
    level = stack[-1]
    nesting.thread.depth = depth = outer_depth + len(stack) - 1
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
                f"The backward of {function_name(level.node)} made a request and never yielded it, "
                "so nothing was computed. Write `yield reentrant.backward(...)` or `... = yield "
                "reentrant.grad(...)`, and call helpers that do so with `yield from`."
            ) from None
        return stop.value
    except BaseException:
        # A Ctrl-C may have arrived just after the backward yielded. It has yet to see that.
        if not _is_suspended(level.backward):
            stack.pop()
        raise
    finally:
        _requests.thread.unyielded = None
    level.grad_enabled = torch.is_grad_enabled()

    if not isinstance(request, Request):
        raise TypeError(
            f"The backward of {function_name(level.node)} yielded a {type(request).__name__}. "
            "Yield only reentrant.grad(...) or reentrant.backward(...), `yield from` a helper, and "
            "`return` the gradients."
        )
    if request in level.unyielded:
        level.unyielded.remove(request)
    check_depth(depth + 1, level.node)
    plan = make_plan(request)
    if plan is None:
        run = nesting.run_nested if request.may_have_stops else nesting.run_here
        return request.answer(run(request.run, request.outputs, request.gradients))
    level.plan = carry_out(request, plan)
    return None


def _step_plan(
    stack: list[_Level], level: _Level, value: object, error: BaseException | None
) -> object:
    """Resume a level's plan. Push the stop that it yields, or return its answer."""
    plan = level.plan
    assert plan is not None
    try:
        node, gradients = plan.send(value) if error is None else plan.throw(error)
    except StopIteration as stop:
        level.plan = None
        return stop.value
    except BaseException:
        # A Ctrl-C may have arrived just after the plan yielded. It too has yet to see that.
        if not _is_suspended(plan):
            level.plan = None
        raise
    stack.append(_Level(node, gradients, False, []))
    return None
