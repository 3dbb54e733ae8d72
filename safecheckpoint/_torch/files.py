"""The calls with which torch writes a file from C++, where Python's audit hooks do not see it."""

from __future__ import annotations

from typing import Any

import torch

_C: Any = torch._C

# The classes and names of methods whose first argument may be a path. PyTorchFileWriter is behind
# torch.save, torch.export.save and torch.package. The ``save`` methods are behind torch.jit.save.
FILE_WRITERS = (
    (_C.PyTorchFileWriter, "__init__"),
    (_C.ScriptModule, "save"),
    (_C.ScriptFunction, "save"),
    (torch.autograd.profiler.profile, "export_chrome_trace"),
)
