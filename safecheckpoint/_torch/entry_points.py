"""The private ways into torch's checkpoint, which the patch has to redirect."""

from . import RELEASE

# torch's checkpoint() is a thin wrapper, which calls whatever this attribute of the function
# inside it holds, and otherwise imports dynamo and fills the attribute in.
CHECKPOINT_TARGET = "__dynamo_disable"
# Composable checkpoint drives one of these.
GENERATORS = (
    "_checkpoint_without_reentrant_generator",
    "_checkpoint_without_reentrant_generator_impl",  # torch 2.14
)
DECORATOR_TARGET = "_checkpoint_impl"  # torch 2.14: what decorated functions call
HAS_DECORATOR_FORM = RELEASE >= (2, 14)


def swapped_privates() -> tuple[str, ...]:
    """The private functions that reach torch's engine without going through ``checkpoint``."""
    return (*GENERATORS, DECORATOR_TARGET) if HAS_DECORATOR_FORM else GENERATORS[:1]
