"""The private ways into torch's checkpoint, which the patch has to redirect."""

from . import RELEASE

HAS_DECORATOR_FORM = RELEASE >= (2, 14)
# torch's checkpoint() is a thin wrapper, which calls whatever this attribute of the function
# inside it holds, and otherwise imports dynamo and fills the attribute in.
CHECKPOINT_TARGET = "__dynamo_disable"
# What a function that torch's checkpoint has decorated calls.
DECORATOR_TARGETS = ("_checkpoint_impl",) if HAS_DECORATOR_FORM else ()
# Composable checkpoint and other libraries drive one of these generators themselves.
_GENERATOR = "_checkpoint_without_reentrant_generator"
GENERATORS = (_GENERATOR, f"{_GENERATOR}_impl") if HAS_DECORATOR_FORM else (_GENERATOR,)
