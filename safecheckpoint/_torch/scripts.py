"""TorchScript's callable classes. torch is removing TorchScript, so any of them may be missing."""

from __future__ import annotations

import torch


def script_classes() -> list[type]:
    names = ("ScriptFunction", "ScriptMethod")
    return [getattr(torch._C, name) for name in names if hasattr(torch._C, name)]
