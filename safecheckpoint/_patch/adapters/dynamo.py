"""Dynamo's way of tracing a call of torch's checkpoint.

Dynamo knows that function by identity and never runs it, so redirecting its code does nothing for a
compiled model. This adapter shows each such call to ``_compiled``, as our own ``checkpoint`` does.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from ..._compiled.tracing import meet_region, site_of
from ..._options import OPTION_NAMES
from ..._report import note_elsewhere
from ..._route import Engine, routing
from ..._torch.dynamo import TRACER_CLASS, TRACER_MODULE, TracedCall
from ..edits import assign, missing

TARGET = TRACER_MODULE


def surprises() -> Iterator[str]:
    return missing(sys.modules[TARGET], TRACER_CLASS)


def install(undo: ExitStack) -> None:
    tracer_class = getattr(sys.modules[TARGET], TRACER_CLASS)
    original = tracer_class.call_function

    # The arguments are dynamo's stand-ins for those of the traced call.
    def call_function(self: object, frame: object, args: list[Any], kwargs: dict) -> object:
        if args and routing.forced is Engine.PLAIN:
            options = ("use_reentrant", *OPTION_NAMES)
            keywords = {name: value for name, value in kwargs.items() if name not in options}
            return args[0].call_function(frame, args[1:], keywords)
        if args and routing.forced is None:
            call = TracedCall(frame, args[0], kwargs.get("context_fn"))
            if not routing.is_auditing:
                meet_region(call)
            elif not any(call.surprises()):
                note_elsewhere(site_of(call), "the compiler", "torch.compile traced it")
        return original(self, frame, args, kwargs)

    assign(undo, tracer_class, "call_function", call_function)
