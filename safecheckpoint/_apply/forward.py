"""The object that stands in for the ``forward`` of a checkpointed block, or of a wide layer.

``nn.Module.__call__`` runs the block's hooks, and between them ``self.forward``, which an attribute
of the instance overrides. So hooks stay outside the region and run once, FSDP's among them.

Such an attribute is not told which instance it was called on, so it has to hold its block. It does
so weakly, or the two would form a cycle that keeps a deleted model's weights until Python's
collector runs. Each way of copying a module binds a new one to the copy.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from types import MethodType

import torch
from torch import nn

from .._tiles import LOGITS, Listener, run_deferring, vocabularies_of
from .._torch.replicas import REPLICATE
from .region import checkpoint_once

_Forward = Callable[..., object]


class Forward:
    listener: Listener | None = None  # is told whether a wide result was tiled or made real

    def __init__(self, block: nn.Module, hidden: _Forward | None, is_on: bool = True) -> None:
        self.block = weakref.ref(block)
        self.hidden = hidden  # a forward that another library had set on the instance before
        self.is_on = is_on

    @classmethod
    def install(cls, block: nn.Module) -> Forward:
        return cls.of(block) or cls(block, vars(block).get("forward"))._attach()

    @classmethod
    def of(cls, block: nn.Module) -> Forward | None:
        """The block's ``Forward``, even if another library has since wrapped ``forward`` again."""
        forward = getattr(vars(block).get(REPLICATE), "__self__", None)
        return forward if isinstance(forward, cls) else None

    def _attach(self) -> Forward:
        vars(self._live_block()).update({"forward": self, REPLICATE: self.replicate})
        return self

    def uninstall(self) -> None:
        # Whoever has wrapped this object still calls it, so it must also let calls through.
        self.is_on = False
        if (block := self.block()) is None or self.of(block) is not self:
            return
        was_outermost = vars(block).get("forward") is self
        for name in [name for name, value in vars(block).items() if self._owns(value)]:
            del vars(block)[name]
        if was_outermost and self.hidden is not None:
            vars(block)["forward"] = self.hidden

    def _owns(self, value: object) -> bool:
        return value is self or (type(value) is MethodType and value.__self__ is self)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        if self.is_on and self._applies_to(args):
            return self._run(args, kwargs)
        return self._real_forward()(*args, **kwargs)

    def _applies_to(self, args: Sequence[object]) -> bool:
        raise NotImplementedError

    def _run(self, args: Sequence[object], kwargs: dict[str, object]) -> object:
        raise NotImplementedError

    def _real_forward(self) -> _Forward:
        if self.hidden is not None:
            return self.hidden
        block = self._live_block()
        # Dynamo can trace the making of a partial, and not that of a method.
        bind = functools.partial if torch.compiler.is_dynamo_compiling() else MethodType
        return bind(type(block).forward, block)

    # With this, ``inspect.signature(block.forward)`` is the real one's. Libraries dispatch on it.
    __wrapped__ = property(_real_forward)

    def _live_block(self) -> nn.Module:
        if (block := self.block()) is None:
            raise ReferenceError(
                "This forward belongs to a block that has been deleted. Keep the block itself, "
                "and copy it with copy.deepcopy, not copy.copy."
            )
        return block

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle and ``copy.deepcopy`` put the block's copy in the place of the block."""
        return type(self), (self._live_block(), self.hidden, self.is_on)

    def replicate(self) -> nn.Module:
        """``nn.DataParallel`` makes a shallow copy of each module for each device."""
        block = self._live_block()
        replica: nn.Module = getattr(type(block), REPLICATE)(block)
        type(self)(replica, self.hidden)._attach()
        return replica


class CheckpointedForward(Forward):
    def _applies_to(self, args: Sequence[object]) -> bool:
        return torch.is_grad_enabled()

    def _run(self, args: Sequence[object], kwargs: dict[str, object]) -> object:
        return checkpoint_once(self._real_forward(), args, kwargs)


class HeadForward(Forward):
    def _applies_to(self, args: Sequence[object]) -> bool:
        return not torch.compiler.is_compiling()

    def _run(self, args: Sequence[object], kwargs: dict[str, object]) -> object:
        forward = functools.partial(self._real_forward(), *args, **kwargs)
        return run_deferring(self._live_block(), LOGITS, forward, listener=self.listener)


class ModelForward(Forward):
    """For a model with no output layer, which may call ``F.linear(h, embedding.weight)`` itself.

    Finding that call means intercepting every operator, so the search stops if the first forward
    makes no such product.
    """

    has_logits: bool | None = None

    def _applies_to(self, args: Sequence[object]) -> bool:
        if torch.compiler.is_compiling() or self.has_logits is False:
            return False
        # Under a TorchFunctionMode, nn.TransformerEncoder leaves its inference fast path, and then
        # returns other values at padded positions.
        parts = () if torch.is_grad_enabled() else self._live_block().modules()
        return not any(isinstance(part, nn.TransformerEncoder) for part in parts)

    def _run(self, args: Sequence[object], kwargs: dict[str, object]) -> object:
        model = self._live_block()
        vocabularies, widths = vocabularies_of(model), set()

        def is_wanted(outputs: int) -> bool:
            widths.add(outputs)
            return outputs in vocabularies

        forward = functools.partial(self._real_forward(), *args, **kwargs)
        output = run_deferring(model, LOGITS, forward, is_wanted, self.listener)
        self.has_logits = self.has_logits or bool(widths & vocabularies)
        return output
