"""What runs in the place of the ``forward`` of a module that ``--fit`` has chosen.

``nn.Module.__call__`` reads ``self.forward``, and runs the module's hooks around that. So the
stand-in is put on the instance just before a call, and takes itself off as it begins to run.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from .._apply.forward import CheckpointedForward, Forward, HeadForward, ModelForward
from .._apply.region import ONLY_ARGUMENTS, checkpoint_once, run_in
from .._base.errors import ChosenSite, user_line
from .._call import Call, OnePass
from .._memory import Phase
from .._options import Options
from .._patch.adapters import kv_cache
from .._patch.adapters.output_hooks import is_gathering_hook
from .._region import Region
from .._report import enter_phase
from .._route import routing
from .._state import exempt
from .._tiles import MLP, run_deferring
from .._torch.checkpoints import is_inside_checkpoint
from .._torch.compiler import is_jit_tracing, is_tracing, never_compiled, starts_no_graph
from .._torch.modes import active_transform, unobserved
from .._torch.modules import forward_hooks
from . import interception
from .notice import Account
from .output import OutputWatch

# With fewer tokens an MLP's tiles would be too small to keep the processor busy.
_FEWEST_MLP_ROWS_ON_CPU, _FEWEST_MLP_ROWS = 1024, 8192


class Lent(Forward):
    def __init__(self, block: nn.Module, account: Account) -> None:
        super().__init__(block, None)
        self.account = self.listener = account
        # Another thread must not remove the stand-in before torch has read ``forward``.
        self.lock = threading.RLock()

    @starts_no_graph
    def lend(self, module: nn.Module, call: Callable[[], object]) -> object:
        """Make a call of the module with this as its ``forward``."""
        if vars(module).get("forward") is self:  # ``_put_on_blocks`` has installed it already.
            return call()
        loan = _Loan(self)
        try:
            loan.begin()
            return call()
        finally:
            loan.end()

    def put_on(self, stand_in: object) -> bool:
        """Set ``stand_in`` as the block's ``forward``. Returns False if it is set already."""
        if (block := self.block()) is None or vars(block).get("forward") is stand_in:
            return False
        self.hidden, vars(block)["forward"] = vars(block).get("forward"), stand_in
        return True

    def take_off(self, stand_in: object) -> None:
        if (block := self.block()) is not None and vars(block).get("forward") is stand_in:
            if self.hidden is None:
                del vars(block)["forward"]
            else:
                vars(block)["forward"] = self.hidden


class _Loan:
    """The ``forward`` for one call. It removes itself before the real ``forward`` runs."""

    @never_compiled
    def __init__(self, lent: Lent) -> None:
        self._lent, self._is_on = lent, False

    @never_compiled
    def begin(self) -> None:
        self._is_on = self._lent.lock.acquire()
        self._lent.put_on(self)

    @starts_no_graph
    def __call__(self, /, *args: object, **kwargs: object) -> object:
        self.end()
        return self._lent(*args, **kwargs)

    @never_compiled
    def end(self) -> None:
        if self._is_on:
            self._lent.take_off(self)
            self._is_on = False
            self._lent.lock.release()


class FittedBlock(Lent, CheckpointedForward):
    offloads = False  # one setting for all blocks
    _region: Region | None = None  # the running call's region, for ``_after_hooks``

    def __init__(self, block: nn.Module, account: Account) -> None:
        super().__init__(block, account)
        self._output = OutputWatch()

    def _run(self, args: Sequence[object], kwargs: dict[str, object]) -> object:
        if torch.compiler.is_compiling():
            return checkpoint_once(self._real_forward(), args, kwargs)
        return self._run_eagerly(args, kwargs)

    @never_compiled
    def _run_eagerly(self, args: Sequence[object], kwargs: dict[str, object]) -> object:
        block, forward, account = self._live_block(), self._real_forward(), self.account
        if is_tracing() or is_jit_tracing() or routing.forced is not None:
            return forward(*args, **kwargs)
        if id(block) in exempt.whole:
            account.note_kept(block, "leave_alone was called on it")
        elif transform := active_transform():
            account.note_kept(block, f"{transform} is active around it")
        elif is_inside_checkpoint():
            account.note_checkpointed_already(block)
        else:
            args, kwargs = kv_cache.without_unasked(block, args, kwargs)
            return self._checkpoint(block, forward, args, kwargs)
        return forward(*args, **kwargs)

    def _checkpoint(
        self,
        block: nn.Module,
        forward: Callable[..., object],
        args: Sequence[object],
        kwargs: dict[str, object],
    ) -> object:
        one_pass = OnePass(self.offloads, is_gathering_hook)
        site = _site(*user_line(), type(block).__name__)
        call = Call(forward, args, kwargs, Options.of({}), site, one_pass=one_pass)
        region, size = Region(call), 0

        def run() -> object:
            nonlocal size
            with interception.seen_by(one_pass, region), self._output.watching(call):
                output = forward(*args, **kwargs)
            if self.account.is_first_step:
                with unobserved():
                    size = region.activation_bytes()
            return output

        output = run_in(region, run, (args, kwargs))
        if one_pass.obstacle is not None:
            self.account.note_kept(block, one_pass.obstacle.cause, one_pass.obstacle.fix)
        elif region.kept_because == ONLY_ARGUMENTS:
            self.account.note_checkpointed_already(block)
        elif region.call is not None:
            self.account.note_checkpointed(block, size, one_pass.offloaded_bytes)
            self._region = region if forward_hooks(block) else None
        return output

    @starts_no_graph
    def lend(self, module: nn.Module, call: Callable[[], object]) -> object:
        try:
            return super().lend(module, call)
        finally:
            self._after_hooks()

    @never_compiled
    def _after_hooks(self) -> None:
        """The block's own hook may have stored its output, whose graph holds the region."""
        region, self._region = self._region, None
        if region is not None and region.call is not None:
            with unobserved():
                region.call.stored.let_go_of_newer_graphs()


_site = functools.lru_cache(maxsize=1024)(ChosenSite)


class FittedHead(Lent, HeadForward):
    def _run(self, args: Sequence[object], kwargs: dict[str, object]) -> object:
        _begin_loss(self.account)
        return super()._run(args, kwargs)


@never_compiled
def _begin_loss(account: Account) -> None:
    if torch.is_grad_enabled() and account.is_trained:
        account.has_called_head = True
        enter_phase(Phase.LOSS, account.device)


class FittedModel(Lent, ModelForward):
    pass


class FittedMlp(Lent):
    def _applies_to(self, args: Sequence[object]) -> bool:
        hidden = args[0] if args else None
        if torch.compiler.is_compiling() or not isinstance(hidden, Tensor) or hidden.is_nested:
            return False
        fewest = _FEWEST_MLP_ROWS_ON_CPU if hidden.is_cpu else _FEWEST_MLP_ROWS
        return math.prod(hidden.shape[:-1]) >= fewest

    def _run(self, args: Sequence[object], kwargs: dict[str, object]) -> object:
        forward = functools.partial(self._real_forward(), *args, **kwargs)
        return run_deferring(self._live_block(), MLP, forward, listener=self.listener)
