"""Regions and ``torch.compile``, with either inside the other.

A region inside compiled code is recomputed by the compiler's own plan, from a graph without side
effects. That cures most of torch's faults, and this package cures the rest:

- ``handover`` gives a traced region to torch's checkpoint, the only one that the compiler knows;
- ``tracing`` runs as dynamo meets the region, and breaks the graph if only our engine can run it;
- ``backend`` wraps the backend of that one graph;
- ``overwritten`` saves a copy of what the backward needs and the forward overwrites.

Compiled code inside a region is recomputed by our engine, and ``graph_order`` sees to it that the
same graph runs in both passes.
"""

from .handover import call_torch, hand_to_tracer

__all__ = ["call_torch", "hand_to_tracer"]
