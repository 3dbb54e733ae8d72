"""``leave_alone``: the user's way to keep an object out of all rewinding."""

from __future__ import annotations

import weakref

_IMMUTABLE = (type(None), int, float, complex, str, bytes, type)

# The ids of the objects that are left alone whole.
whole: set[int] = set()
# The attributes that are left alone, by the id of their object.
attributes: dict[int, frozenset[str]] = {}
# What keeps each id meaningful: a finalizer, or the object if it cannot be held weakly.
_held: dict[int, object] = {}
# Counts the calls of ``leave_alone``, so that a record made before one is not used after it.
revision = 0


def leave_alone(obj: object, *attribute_names: str) -> None:
    """Never read, rewind or restore an object, or some of its attributes.

    Use it for state that is meant to differ between the passes, or that another thread owns. The
    recompute then sees that state as it is, and what it writes there stays, as with torch's
    checkpoint. It holds for as long as the object lives, and not for copies. A plain list or dict
    is kept alive by it, so for a short-lived one name the attribute that holds it.

    Args:
        obj: a module, a tensor, a container, a random generator or any other mutable object.
        attribute_names: attributes, buffers or children of ``obj``, or keys if it is a dict. They
            need not exist yet. With none, the whole object is left alone, and all that is under it.

    Example::

        safecheckpoint.leave_alone(model, "is_replaying", "batch_queue")
    """
    global revision
    if isinstance(obj, _IMMUTABLE):
        raise TypeError(
            f"leave_alone needs the object that holds the state, but got a {type(obj).__name__}. "
            "Write leave_alone(model, 'steps'), not leave_alone(model.steps)."
        )
    for name in attribute_names:
        if not isinstance(name, str):
            raise TypeError(f"Attribute names must be strings, each on its own, not {name!r}.")
        if "." in name and not isinstance(obj, dict):
            path, _, last = name.rpartition(".")
            raise ValueError(f"{name!r} is a path. Write leave_alone(obj.{path}, {last!r}).")
    key = id(obj)
    if key not in _held:
        can_die = type(obj).__weakrefoffset__
        _held[key] = weakref.finalize(obj, _forget, key) if can_die else obj
    if attribute_names:
        attributes[key] = attributes.get(key, frozenset()).union(attribute_names)
    else:
        whole.add(key)
    revision += 1


def _forget(key: int) -> None:
    whole.discard(key)
    attributes.pop(key, None)
    del _held[key]
