"""``debug=True``: find the first operator at which the forward and the recompute part.

A dispatch mode notes each operator of both passes, with a sample of its result. That is slow, and
synchronises an accelerator, so it is only for finding the cause of an error.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.elements import pick
from .._base.errors import user_line
from .._base.samples import TOLERANCE, as_tensor, compare, digest
from .._torch.modes import TorchDispatchMode, unobserved

_CONTEXT = 3
# Hooks detach, and autocast caches its casts, so the passes may differ in how often these run.
_IGNORED = ("aten.detach.", "aten.alias.", "aten._to_copy.", "prim.")


class _Operator(NamedTuple):
    call: str  # its name and its arguments' shapes
    place: str  # the user's line
    result: Tensor | None  # a sample of its first result

    def __str__(self) -> str:
        return f"{self.call[:160]}  at {self.place}"


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        shape = "jagged" if value.is_nested else list(value.shape)
        return f"{str(value.dtype).removeprefix('torch.')}{shape}"
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_describe, value))}]"
    return repr(value) if isinstance(value, (int, float, str)) else type(value).__name__


class _Recorder(TorchDispatchMode):
    def __init__(self, operators: list[_Operator], exact: bool) -> None:
        super().__init__()
        self.operators, self.exact = operators, exact

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        output = func(*args, **(kwargs or {}))
        name = str(func)
        if not name.startswith(_IGNORED):
            # Later results are often workspaces, and empty() has no values to compare.
            first = output[0] if isinstance(output, (tuple, list)) and output else output
            with unobserved():
                result = (
                    self._sample(first)
                    if isinstance(first, Tensor) and "empty" not in name
                    else None
                )
                call = f"{name}({', '.join(map(_describe, args))})"
            self.operators.append(_Operator(call, "{}:{}".format(*user_line()), result))
        return output

    def _sample(self, tensor: Tensor) -> Tensor | None:
        if self.exact:
            return None if (sample := digest(tensor)) is None else as_tensor(sample)
        return None if (elements := pick(tensor)) is None else elements.clone().cpu()


class Trace:
    def __init__(self, exact: bool) -> None:
        self.exact = exact
        self.forward: list[_Operator] = []
        self.recompute: list[_Operator] = []

    def record_forward(self) -> _Recorder:
        return _Recorder(self.forward, self.exact)

    def record_recompute(self) -> _Recorder:
        self.recompute = []
        return _Recorder(self.recompute, self.exact)

    def explain(self, tolerance: float) -> str:
        with unobserved():
            index, reason = self._first_parting(tolerance)
        lines = [f"The passes part at operator {index + 1}: {reason}."]
        lines += [f"  both       {op}" for op in self.forward[max(index - _CONTEXT, 0) : index]]
        for label, operators in (("forward  ", self.forward), ("recompute", self.recompute)):
            lines.append(f"  {label}  {operators[index] if index < len(operators) else '(ended)'}")
        return "\n".join(lines)

    def _first_parting(self, tolerance: float) -> tuple[int, str]:
        pairs = list(zip(self.forward, self.recompute, strict=False))
        # Prefer a difference that rounding cannot explain, but settle for any.
        for allowed in (max(tolerance, TOLERANCE[torch.float32]), 0.0):
            for index, (then, now) in enumerate(pairs):
                if then.call != now.call:
                    return index, "they call different operators, or pass different arguments"
                if then.result is None or now.result is None:
                    continue
                if difference := compare(then.result, now.result, allowed):
                    return index, f"the same call gives another result ({difference.description})"
        return len(pairs), "every operator before it agrees"
