"""Tell the user what ``--fit`` has done to each model, and what it has not, when a step has ended.

A notice has only what was seen to happen. Each fact is said once, in the step in which it is new.
"""

from __future__ import annotations

import collections
import sys
import threading
from collections.abc import Hashable, Iterator, Mapping

import torch
from torch import nn

from .._base.sizes import format_size
from .._report import printable
from .._route import routing
from .._tiles import LOGITS, Purpose, vocabularies_of

_Fact = tuple[Hashable, str]  # a key that identifies the fact, and its text
_ALREADY, _COMPILED, _CHECKPOINTED = "already", "compiled", "checkpointed"
_MOST_FACTS = 8  # of one kind, for one model. A reason can name something new in each step.

_said: set[Hashable] = set()
_active: dict[Account, None] = {}  # the accounts active since the last notice, in order
_lock = threading.RLock()
has_found_a_model = False


class _Running(threading.local):
    def __init__(self) -> None:
        self.accounts: list[Account] = []  # of the models whose calls have not ended


_running = _Running()


class Account:
    """What has happened to one model. It holds none of its modules."""

    def __init__(self, model: nn.Module, blocks: Mapping[str, nn.Module]) -> None:
        self.name, self.has_blocks = type(model).__name__, bool(blocks)
        self.head: str | None = None  # the name of its output layer
        self.device = _device_of(model)
        self._result = "the logits" if vocabularies_of(model) else "the wide output"
        self.is_trained, self.is_first_step = False, True
        self.has_called_head = self.has_spared_cache = False
        # For each thing that was done to blocks, or reason for keeping them: their classes by id.
        self._blocks: dict[Hashable, dict[int, str]] = collections.defaultdict(dict)
        self._released = self._offloaded = self._cache = 0  # bytes
        self._tiled: dict[Purpose, int] = {}  # the bytes of the largest result
        self._real: dict[tuple[Purpose, str], None] = {}  # the reasons, as an ordered set

    def begin_training(self) -> None:
        global has_found_a_model
        self.is_trained = has_found_a_model = True
        _active[self] = None

    def enter_model(self, model: nn.Module) -> None:
        _running.accounts.append(self)
        self.device, _active[self] = _device_of(model), None

    # ------------------------------------------------------------ what happens

    def note_checkpointed(self, block: nn.Module, size: int, offloaded: int) -> None:
        self._note(_CHECKPOINTED, block)
        self._released += size
        self._offloaded += offloaded

    def note_checkpointed_already(self, block: nn.Module) -> None:
        self._note(_ALREADY, block)

    def note_compiled(self, block: nn.Module) -> None:
        if torch.is_grad_enabled():
            self._note(_COMPILED, block)

    def note_not_compiled(self, block: nn.Module, cause: str, fix: str) -> None:
        self._blocks[_COMPILED].pop(id(block), None)
        self.note_kept(block, cause, fix)

    def note_kept(self, block: nn.Module, cause: str, fix: str = "") -> None:
        if (cause, fix) in self._blocks or len(self._blocks) < _MOST_FACTS:
            self._note((cause, fix), block)

    def note_cache(self, size: int) -> None:
        self._cache = max(self._cache, size)

    def note_tiled(self, purpose: Purpose, size: int) -> None:
        self._tiled[purpose], _active[self] = max(self._tiled.get(purpose, 0), size), None

    def note_real(self, purpose: Purpose, reason: str) -> None:
        if len(self._real) < _MOST_FACTS:
            self._real[purpose, reason] = _active[self] = None

    def _note(self, what: Hashable, block: nn.Module) -> None:
        self._blocks[what][id(block)], _active[self] = type(block).__name__, None

    # ------------------------------------------------------------ what is said

    def facts(self, is_complete: bool) -> Iterator[_Fact]:
        """``is_complete`` says that the step has ended, so what has not run yet never will."""
        if self.is_trained:
            yield from self._on_blocks(is_complete)
        yield from self._on_wide_tensors()
        if self.is_trained and is_complete and self.is_first_step and not self.has_called_head:
            yield from self._on_the_head()
        if self.has_spared_cache:
            yield "no cache", "did without the KV cache, which the call had not asked for"
        if self._cache:
            size = format_size(self._cache)
            yield "cache", f"left a KV cache of {size}. If nothing reads it, pass use_cache=False"

    def _on_blocks(self, is_complete: bool) -> Iterator[_Fact]:
        for what, blocks in list(self._blocks.items()):
            kinds = collections.Counter(blocks.values())
            counted = " and ".join(f"{count} {kind}" for kind, count in kinds.items())
            if not blocks or (what == _COMPILED and self._blocks.get(_CHECKPOINTED)):
                continue
            if what == _CHECKPOINTED:
                saving = f", whose activations take {format_size(self._released)}"
                yield what, f"checkpointed {counted}{saving * bool(self._released)}"
            elif what == _ALREADY:
                yield what, f"left {counted} to the program's own checkpoints"
            elif what == _COMPILED:
                yield what, f"gave {counted} to torch.compile to checkpoint"
            else:
                cause, fix = what  # type: ignore[misc]
                advice = f". To save that memory, {fix}" if fix else ""  # type: ignore[has-type]
                yield what, f"did not checkpoint {counted}, because {cause}{advice}"  # type: ignore[has-type]
        if self._offloaded:
            yield "offloaded", f"moved {format_size(self._offloaded)} of their inputs to the host"
        if not self.has_blocks:
            fix = "Name its parts with safecheckpoint.apply(model, where=...)"
            yield "no blocks", f"found no repeated blocks to checkpoint. {fix}"
        elif is_complete and self.is_first_step and not any(self._blocks.values()):
            why = "none was called as block(x), or none saved anything for the backward"
            yield "no calls", f"checkpointed no block, as {why}"

    def _on_wide_tensors(self) -> Iterator[_Fact]:
        logits = f"{self._result} of {self.head}" if self.head else self._result
        for purpose, size in list(self._tiled.items()):
            was_real = any(purpose is other for other, _ in self._real)
            if purpose is not LOGITS:
                yield purpose, f"ran {'some' if was_real else 'the'} MLPs in tiles"
            elif not was_real:
                yield (
                    purpose,
                    f"computed {logits} in tiles, and never held all {format_size(size)}",
                )
        for purpose, reason in list(self._real):
            what = logits if purpose is LOGITS else "an MLP's activations"
            yield (purpose, reason), f"held {what} whole: {reason}"

    def _on_the_head(self) -> Iterator[_Fact]:
        if self.head is None:
            return
        if self._blocks.get(_COMPILED):
            why = "that layer runs in compiled code"
        else:
            why = "that layer was not called. A trainer with a fused loss uses its weight instead"
        yield "no call of the head", f"saved nothing on {self._result} of {self.head}, as {why}"


def _device_of(model: nn.Module) -> torch.device | None:
    return next((weight.device for weight in model.parameters()), None)


def current_account() -> Account | None:
    return _running.accounts[-1] if _running.accounts else None


def is_inside_model() -> bool:
    return bool(_running.accounts)


def leave_model() -> None:
    _running.accounts.pop()


def say_news(is_complete: bool = True) -> None:
    with _lock:
        accounts = list(_active)
        _active.clear()
        for account in accounts if routing.forced is None else ():  # Else verify has turned it off.
            # Key facts by class name, since a program may copy its model in every step.
            facts = {
                (account.name, account.is_trained, k): v for k, v in account.facts(is_complete)
            }
            if news := [text for key, text in facts.items() if key not in _said]:
                _said.update(facts)
                when = "first" if account.is_first_step else "last"
                step = f"the {when} step" if is_complete else "a step that did not end"
                opening = f"safecheckpoint: in {step} of {account.name}, --fit"
                say([opening, *(f"  - {text}." for text in news)])
            account.is_first_step &= not is_complete


def forget() -> None:
    """A ``fit`` that is turned on anew gives its notices anew."""
    _said.clear()


def say(lines: list[str]) -> None:
    write_to_stderr("\n".join(map(printable, lines)))


def write_to_stderr(text: str) -> None:
    # The program may have sent its errors to a log, and closed that.
    stream = sys.__stderr__ if getattr(sys.stderr, "closed", False) else sys.stderr
    # One write, so that the texts of several ranks do not interleave.
    print(f"{text}\n", end="", file=stream, flush=True)
