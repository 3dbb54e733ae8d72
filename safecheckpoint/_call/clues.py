"""What the user is told about an attempt. A message says only what was seen."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice

from torch import Tensor

from .._base.errors import ChosenSite, add_note, warn_once
from .._check.messages import NAMES_SHOWN, Clues
from .._state import Change, Role
from .._state.change import ORDER, VALUES, Changes
from .._torch.tensors import is_parameter
from .replay import Replay
from .undo import Effect, Effects
from .writes import is_output, tensor_in, values_in

_NO_CLUES = Clues(())


def of(replay: Replay) -> Clues:
    plan, writes = replay.plan, replay.writes
    if not replay.changes:
        return _NO_CLUES
    names = replay.call.names(replay.record)

    def named(changes: Iterable[Change]) -> list[str]:
        return list(dict.fromkeys(map(names.of, islice(changes, 2 * NAMES_SHOWN))))

    causes = [_cause(name, tensor) for name, tensor in _lost(replay)]
    uncopied = {(id(tensor), VALUES) for tensor in writes.uncopied if not replay.loads_weights}
    others = (c for e, c in plan.left.items() if e not in writes.entries and not _is_tensor(c))
    return Clues(
        causes,
        named(c for entry, c in plan.left.items() if entry in writes.outputs or entry in uncopied),
        named(c for c in others if c.role is not Role.TAG and not is_output(c)),
        named(change for entry, change in plan.rewound.items() if entry in writes.entries),
        bool(plan.rewound),
    )


def _lost(replay: Replay) -> list[tuple[str, Tensor]]:
    """The tensors that have no copy, and that other code has written since the forward."""
    writes, names = replay.writes, replay.call.names(replay.record)
    if replay.loads_weights:
        return []
    changed = [c for e, c in replay.plan.left.items() if e not in writes.entries]
    lost = [tensor_in(change) for change in changed if _has_lost_values(change)]
    lost += replay.loads.overwritten if replay.loads else ()
    return [(names.of_tensor(id(t), is_parameter(t)), t) for t in lost[:NAMES_SHOWN]]


def _has_lost_values(change: Change) -> bool:
    if change.key is not VALUES:
        return False
    old, new = values_in(change)  # Sharding gives a weight other memory with the same values.
    return not old.has_copy and (old.version != new.version or old.equals(new) is False)


def _cause(name: str, tensor: Tensor) -> str:
    if is_parameter(tensor):
        return (
            f"{name} was modified by an inplace operation between the forward and the backward, "
            "such as optimizer.step()"
        )
    return f"{name} was changed in place after the forward"


def _is_tensor(change: Change) -> bool:
    return change.key is VALUES


def add_to(error: Exception, replay: Replay) -> None:
    clues = of(replay)
    site = replay.call.site
    advice = f" To go on, {site.way_out}." if isinstance(site, ChosenSite) else clues.on_writes()
    add_note(error, f"Raised while recomputing {site}.{clues.aside()}{advice}")


def rewound(replay: Replay, effects: Effects) -> list[str]:
    """The names of what torch's checkpoint would have left to the recompute, or repeated."""
    substitutes = replay.thawer.substitutes if replay.thawer else ()
    changes = replay.plan.rewound | effects.of(Effect.REPEAT)
    names = replay.call.names(replay.record) if changes else None
    shown = [c for c in changes.values() if c.key is not ORDER and id(c.old) not in substitutes]
    return [names.of(change) for change in shown if names]


def warn_of_lasting_writes(replay: Replay, strays: Changes) -> None:
    """Today's data may have made the recompute write a tensor that has no copy."""
    site = replay.call.site
    for change in filter(_has_lost_values, strays.values() if replay.plan.has_choice else ()):
        name = replay.call.names(replay.record).of(change)
        message = (
            f"{site}: its recompute changed {name} in place, which its forward had not, and there "
            "is no copy to put back. Make that update outside the region."
        )
        warn_once(site, f"lasting write to {name}", message)
