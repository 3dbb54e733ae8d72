"""Save a copy of each input that a compiled forward overwrites and its backward reads.

The compiler turns ``centre.lerp_(mean, 0.5)`` into a pure operator, and one ``copy_`` into
``centre`` at the end of the forward. To recompute ``h - centre`` it saves ``centre`` itself, which
holds the new value by the time of the backward. The gradients are then wrong, and nothing notices,
since the tensor is saved after the write.

The cure comes after the partitioner has chosen what to save, when it is known exactly which saved
tensors share memory with an overwritten input. Those are replaced by copies taken before the write.
A graph that has none is not touched.
"""

from __future__ import annotations

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

_aten = torch.ops.aten


def save_copies_of_overwritten_inputs(
    forward: fx.GraphModule, backward: fx.GraphModule, results: int
) -> None:
    """Edit ``forward``, whose outputs after the first ``results`` are saved for ``backward``."""
    # A backward that writes to an input itself needs the input, and not a copy.
    overwritten = _overwritten(forward.graph) - _overwritten(backward.graph)
    if not overwritten:
        return
    (output,) = forward.graph.find_nodes(op="output")
    values = list(output.args[0])
    stale = [node for node in values[results:] if _memory_of(node) in overwritten]
    copies = {node: _copy(node) for node in dict.fromkeys(stale)}
    values[results:] = [copies.get(node, node) for node in values[results:]]
    output.args = (tuple(values),)
    forward.recompile()


def _overwritten(graph: fx.Graph) -> set[StorageWeakRef]:
    writes = graph.find_nodes(op="call_function", target=_aten.copy_.default)
    return {memory for write in writes if (memory := _memory_of(write.args[0])) is not None}


def _memory_of(node: fx.Node) -> StorageWeakRef | None:
    """The storage of the tensor that stood for this node in the trace. Views share it."""
    example = node.meta.get("val")
    if isinstance(example, torch.Tensor) and example.layout is torch.strided:
        return StorageWeakRef(example.untyped_storage())
    return None


def _copy(node: fx.Node) -> fx.Node:
    """Add a node that copies this one as early as it can. The writes are last in the graph."""
    graph = node.graph
    after = graph.find_nodes(op="placeholder")[-1] if node.op == "placeholder" else node
    example = node.meta["val"].detach().clone()
    with graph.inserting_after(after):
        copy = graph.call_function(_aten.clone.default, (node,))
    copy.meta["val"] = example
    return copy
