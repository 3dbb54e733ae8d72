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

from .._torch.partitioner import inputs_written_afterwards, writes_an_input

_aten = torch.ops.aten


def save_copies_of_overwritten_inputs(
    forward: fx.GraphModule, backward: fx.GraphModule, results: int
) -> None:
    """Edit ``forward``, whose outputs after the first ``results`` are saved for ``backward``."""
    _drop_repeated_writes(forward, backward)
    overwritten = _memory_of_all([*_write_targets(forward), *inputs_written_afterwards(forward)])
    # A backward that writes to an input itself needs the input, and not a copy.
    overwritten -= _memory_of_all(_write_targets(backward))
    if not overwritten:
        return
    (output,) = forward.graph.find_nodes(op="output")
    values = list(output.args[0])
    stale = [node for node in values[results:] if _memory_of(node) in overwritten]
    copies = {node: _copy(node) for node in dict.fromkeys(stale)}
    values[results:] = [copies.get(node, node) for node in values[results:]]
    output.args = (tuple(values),)
    forward.recompile()


def _drop_repeated_writes(forward: fx.GraphModule, backward: fx.GraphModule) -> None:
    """Older releases, such as 2.6, put a write into both graphs if its target is saved."""
    done = {write.name for write in _writes(forward)}
    if repeated := [write for write in _writes(backward) if write.name in done and not write.users]:
        for write in repeated:
            backward.graph.erase_node(write)
        backward.graph.eliminate_dead_code()
        backward.recompile()


def _writes(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in module.graph.nodes if writes_an_input(node)]


def _write_targets(module: fx.GraphModule) -> list[fx.Node]:
    return [write.all_input_nodes[0] for write in _writes(module)]


def _memory_of_all(nodes: list[fx.Node]) -> set[StorageWeakRef]:
    return {memory for memory in map(_memory_of, nodes) if memory is not None}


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
