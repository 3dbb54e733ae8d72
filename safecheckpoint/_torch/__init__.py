"""Every private torch name that the package uses, and every difference between releases.

Keeping them here means that a new torch release can break only this folder. There is one file for
each topic, and each shim names the release that retires it.
"""

import torch
from packaging.version import Version

RELEASE = Version(torch.__version__).release[:2]


def __getattr__(name: str) -> object:
    """Pickles written by safecheckpoint 0.1.0 name our ``GraphExecGroup`` by this path."""
    if name != "GraphExecGroup":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .stock import GraphExecGroup

    return GraphExecGroup
