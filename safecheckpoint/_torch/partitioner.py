"""The compiler's partitioner, which cuts one traced graph into a forward and a backward."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.fx import GraphModule, Node

# Each of torch's partitioners chooses what to save, and then has this function build both graphs.
_MODULE, _SPLIT = "torch._functorch.partitioners", "_extract_fwd_bwd_modules"


def surprises() -> Iterator[str]:
    if not hasattr(importlib.import_module(_MODULE), _SPLIT):
        yield f"{_MODULE}.{_SPLIT} is missing"


def writes_an_input(node: Node) -> bool:
    """Whether the node gives an input of its graph new values, or new memory as ``.data =`` does.

    The operators that do so differ between releases, so they are recognised by their schema.
    """
    operator: Any = node.target
    if getattr(operator, "namespace", None) != "aten" or not node.args:
        return False
    first = operator._schema.arguments[0].alias_info
    is_input = getattr(node.args[0], "op", None) == "placeholder"
    return is_input and first is not None and first.is_write


def inputs_written_afterwards(forward: GraphModule) -> list[Node]:
    """The inputs whose new values the forward returns, for its caller to copy into them.

    The compiler handles a write to an input in this way if the input needs a gradient, or the
    backend wants a pure graph.
    """
    (output,) = forward.graph.find_nodes(op="output")
    # Before 2.9 nodes have no descriptions. Autograd's version check then reports such a write.
    written = [getattr(result, "mutated_input", None) for result in output.meta.get("desc") or ()]
    inputs = forward.graph.find_nodes(op="placeholder")
    return [node for node in inputs if node.meta.get("desc", False) in written]


@contextmanager
def after_each_split(edit: Callable[[GraphModule, GraphModule, int], None]) -> Iterator[None]:
    """Call ``edit(forward, backward, results)`` on each pair of graphs that is built inside.

    The first ``results`` outputs of the forward are for its caller, and the others are saved for
    the backward. Dynamo compiles under one lock, so no other thread's graph comes by meanwhile.
    """
    partitioners = importlib.import_module(_MODULE)
    split = getattr(partitioners, _SPLIT)

    @functools.wraps(split)
    def split_and_edit(*args: Any, num_fwd_outputs: int, **kwargs: Any) -> Any:
        forward, backward = split(*args, num_fwd_outputs=num_fwd_outputs, **kwargs)
        edit(forward, backward, num_fwd_outputs)
        return forward, backward

    setattr(partitioners, _SPLIT, split_and_edit)
    try:
        yield
    finally:
        setattr(partitioners, _SPLIT, split)
