"""transformers fills a KV cache by default, also in training, and that holds every layer's keys.

Under ``--fit`` a model still makes its cache, so that its masks and the places of its outputs stay
as they are. But if gradients are on and nobody asked for one, its layers do not get it, as under
the library's own checkpoint switch. The empty cache then refuses to be read.
"""

from __future__ import annotations

import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NoReturn

from torch import Tensor, nn

from ..._base.errors import CheckpointError
from ..._base.tensors import tensors_in
from ..._torch.compiler import never_compiled

_LIBRARY = "transformers."
_NOT_FILLED = (
    "Under --fit, a call with gradients on does without its cache unless it asks for one.\n"
    "What to do: pass use_cache=True to that call of the model."
)
_INNER_CACHES = ("self_attention_cache", "cross_attention_cache")


class _Running(threading.local):
    call: ModelCall | None = None


_running = _Running()


def may_make_cache(module: nn.Module) -> bool:
    """Whether the module runs a ``forward`` of transformers' own.

    A user's ``forward`` is excluded, because it may ask an inner model for its cache.
    """
    forward = type(module).forward if _is_instance(module, "PreTrainedModel") else None
    return str(getattr(forward, "__module__", "")).startswith(_LIBRARY)


class ModelCall:
    """A context manager around one call of a module for which ``may_make_cache`` holds."""

    is_asked: bool

    @never_compiled
    def __init__(self, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        self._outer = _running.call
        # An outer model has filled in use_cache's default or made the cache, so go by the outer
        # call.
        if self._outer is not None:
            self.is_asked = self._outer.is_asked
        else:
            has_flag = bool(kwargs.get("use_cache")) or any(each is True for each in args)
            has_past = kwargs.get("past_key_values") is not None
            self.is_asked = has_flag or has_past or bool(_caches_in(args, kwargs))
        self.withheld: dict[int, Any] = {}  # the caches, by id
        self.given: dict[int, Any] = {}
        self.block_calls: set[Hashable] = set()  # the block calls whose cache was withheld

    @never_compiled
    def __enter__(self) -> ModelCall:
        _running.call = self
        return self

    @never_compiled
    def __exit__(self, *exc_info: object) -> None:
        _running.call = self._outer
        for cache in self.withheld.values():
            for each in _with_inner(cache):
                if "layers" in vars(each):
                    each.layers = _Unfilled()

    def filled(self) -> list[Tensor]:
        """The tensors in the caches that this call's blocks were given."""
        layers = [
            layer
            for cache in self.given.values()
            for each in _with_inner(cache)
            for layer in vars(each).get("layers", ())
        ]
        return [tensor for layer in layers for tensor in tensors_in(layer)]


def without_unasked(
    block: nn.Module, args: Sequence[object], kwargs: dict[str, object]
) -> tuple[Sequence[object], dict[str, object]]:
    """The arguments for a block, with None in the place of a cache that nobody asked for."""
    if (call := _running.call) is None or not (caches := _caches_in(args, kwargs)):
        return args, kwargs
    can_do_without = _is_instance(block, "GradientCheckpointingLayer") and not getattr(
        block, "_can_checkpoint_with_cache", False
    )
    if call.is_asked or call.given or not can_do_without:
        call.given |= {key: cache for key, cache in caches.items() if key not in call.withheld}
        return args, kwargs
    # A layer that runs twice would read its own keys, unless an integer argument, such as a layer
    # index, selects another entry of the cache.
    block_call = id(block), *(each for each in (*args, *kwargs.values()) if type(each) is int)
    if block_call in call.block_calls:
        raise CheckpointError(
            f"A {type(block).__name__} runs twice on one KV cache, and so reads it. {_NOT_FILLED} "
            "If its second run is not meant to see the keys of its first, pass use_cache=False."
        )
    call.block_calls.add(block_call)
    call.withheld |= caches
    return (
        [None if id(value) in caches else value for value in args],
        {name: None if id(value) in caches else value for name, value in kwargs.items()},
    )


class _Unfilled:
    """Replaces a withheld cache's list of layers, and raises on any use."""

    def _refuse(self, *_arguments: object) -> NoReturn:
        raise CheckpointError(f"This KV cache was not filled. {_NOT_FILLED}")

    __len__ = __iter__ = __getitem__ = __setitem__ = append = _refuse

    def __repr__(self) -> str:
        return "<not filled under --fit: pass use_cache=True>"


def _caches_in(args: Sequence[object], kwargs: Mapping[str, object]) -> dict[int, Any]:
    values = (*args, *kwargs.values())
    return {
        id(each): each
        for each in values
        if type(each) is not Tensor and _is_instance(each, "Cache")
    }


def _with_inner(cache: object) -> list[Any]:
    return [cache, *(vars(cache)[name] for name in _INNER_CACHES if name in vars(cache))]


def _is_instance(value: object, name: str) -> bool:
    bases = type(value).__mro__
    return any(base.__name__ == name and base.__module__.startswith(_LIBRARY) for base in bases)
