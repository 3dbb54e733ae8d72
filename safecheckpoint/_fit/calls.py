"""See the call of every module, and the end of every backward.

A model shows itself by being called, so ``nn.Module.__call__`` looks at each module that it has not
met. A global forward hook would be too late, as torch has read ``forward`` by then.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import nn

from .._base.errors import CheckpointError
from .._call import inputs
from .._memory import Phase
from .._patch import edits
from .._patch.adapters import kv_cache
from .._report import enter_phase, note_cache
from .._state import exempt
from .._tiles.differentiate import is_differentiating_a_tile
from .._torch.compiler import is_jit_tracing, is_tracing, never_compiled, starts_no_graph
from .._torch.dynamo import was_refused_inside
from .._torch.engine import ENGINE_ENTRY, current_backward_id
from .._torch.modules import has_compiled_call, has_forward_pre_hooks, is_compiled
from .._torch.replicas import REPLICATE
from . import closing, forwards, models, notice
from .models import Choice, choices

_Call = Callable[[], object]
_NO_REGION = "torch.compile(fullgraph=True) cannot make a region of a block with side effects"


def install(undo: ExitStack) -> None:
    call: Callable[..., object] = nn.Module.__call__

    @starts_no_graph
    @functools.wraps(call)
    def fit_and_call(self: nn.Module, /, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling() or (choice := _choice_of(self, args, kwargs)) is None:
            return call(self, *args, **kwargs)
        run: _Call = functools.partial(call, self, *args, **kwargs)
        if has_compiled_call(self):
            run = functools.partial(_call_compiled, self, choice, run)
        if choice.forward is not None and (is_compiled(type(self)) or not has_compiled_call(self)):
            run = functools.partial(choice.forward.lend, self, run)
        if choice.may_make_cache:
            run = functools.partial(_call_without_cache, run, args, kwargs)
        return run() if choice.account is None else _call_model(self, choice.account, run)

    replicate = getattr(nn.Module, REPLICATE)

    @functools.wraps(replicate)
    def replicate_with_choice(self: nn.Module) -> nn.Module:
        models.copy_choice(self, replica := replicate(self))
        return replica

    edits.assign(undo, nn.Module, "__call__", fit_and_call)
    edits.assign(undo, nn.Module, REPLICATE, replicate_with_choice)


def watch_backwards(undo: ExitStack) -> None:
    run_backward = getattr(torch.autograd, ENGINE_ENTRY)

    @starts_no_graph
    @functools.wraps(run_backward)
    def run_and_tell(*args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling() or _is_part_of_a_step():
            return run_backward(*args, **kwargs)
        try:
            enter_phase(Phase.BACKWARD, None)
            result = run_backward(*args, **kwargs)
        except Exception as error:
            closing.meet_error(error)
            raise
        _end_backward()
        return result

    edits.assign(undo, torch.autograd, ENGINE_ENTRY, run_and_tell)


@never_compiled
def _is_part_of_a_step() -> bool:
    """Whether this backward is inside a step: in another backward, a model's forward or a tile."""
    return current_backward_id() != -1 or notice.is_inside_model() or is_differentiating_a_tile()


@never_compiled
def _end_backward() -> None:
    enter_phase(Phase.BETWEEN_STEPS, None)
    inputs.stop_sharing()
    notice.say_news()


@never_compiled
def _choice_of(module: nn.Module, args: object, kwargs: object) -> Choice | None:
    """The module's ``Choice``, made on first sight. None if the call can run unchanged."""
    choice = choices.get(id(module))
    is_new = choice is None or (not choice.is_trained and torch.is_grad_enabled())
    # Choose nothing new during a backward: a recompute must run as its forward did.
    if is_new and not is_tracing() and current_backward_id() == -1:
        models.meet(module, (args, kwargs))
        choice = choices.get(id(module))
    if choice is None or choice.is_plain(module) or is_tracing() or is_jit_tracing():
        return None
    return choice


@starts_no_graph
def _call_model(model: nn.Module, account: notice.Account, run: _Call) -> object:
    if current_backward_id() != -1:
        return run()
    _begin_model(model, account)
    try:
        output = run()
    except Exception as error:
        closing.meet_error(error)
        raise
    finally:
        notice.leave_model()
    _end_model(account)
    return output


@never_compiled
def _begin_model(model: nn.Module, account: notice.Account) -> None:
    account.enter_model(model)
    is_training = torch.is_grad_enabled() and account.is_trained
    enter_phase(Phase.FORWARD if is_training else Phase.EVALUATION, account.device)


@never_compiled
def _end_model(account: notice.Account) -> None:
    if torch.is_grad_enabled() and account.is_trained:
        enter_phase(Phase.LOSS, account.device)


@starts_no_graph
def _call_without_cache(run: _Call, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    with kv_cache.ModelCall(args, kwargs) as call:
        output = run()
    _note_cache(call)
    return output


@never_compiled
def _note_cache(call: kv_cache.ModelCall) -> None:
    if (account := notice.current_account()) is not None:
        if call.withheld:
            account.has_spared_cache = True
        if filled := call.filled():
            account.note_cache(note_cache(filled))


@starts_no_graph
def _call_compiled(module: nn.Module, choice: Choice, run: _Call) -> object:
    """Keep the blocks' stand-ins on for the whole call, as tracing and guards read ``forward``."""
    blocks = _put_on_blocks(module, choice)
    try:
        return run()
    except Exception as error:
        if not (blocks and was_refused_inside(error, forwards.__file__)):
            raise
        _do_without(module, choice, blocks, error)
    finally:
        _take_off(blocks)
    return run()


@never_compiled
def _put_on_blocks(module: nn.Module, choice: Choice) -> list[forwards.Lent]:
    found = []
    for each in models.blocks_inside(module, choice):
        block = each.block()
        # A block that is compiled separately gets an eager region around it instead.
        if block is None or is_compiled(type(block)) or id(block) in exempt.whole:
            continue
        if each.put_on(each):
            found.append(each)
            each.account.note_compiled(block)
    return found


@never_compiled
def _take_off(blocks: list[forwards.Lent]) -> None:
    for each in blocks:
        each.take_off(each)


@never_compiled
def _do_without(
    module: nn.Module, choice: Choice, blocks: list[forwards.Lent], error: Exception
) -> None:
    """Stop checkpointing the blocks after ``fullgraph=True`` has refused them.

    The graph has not run, so the call can be made again, unless a pre-hook has already run.
    """
    if has_forward_pre_hooks(module):
        raise CheckpointError(
            f"--fit checkpoints the blocks of this {type(module).__name__}, but {_NO_REGION}.\n"
            "What to do: leave those blocks out of --fit, by calling "
            "safecheckpoint.leave_alone(block) on each, or compile without fullgraph=True."
        ) from error
    choice.blocks = []
    for each in blocks:
        if (block := each.block()) is not None:
            each.account.note_not_compiled(block, _NO_REGION, "compile without fullgraph=True")
