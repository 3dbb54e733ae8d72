"""The monkeypatch: code that calls another checkpoint runs ours, without being edited.

``switch`` turns it on and off. ``adapters`` has one file for each thing that is changed, and they
make their changes through ``edits``, which records how to undo each. ``functions`` covers
the checkpoints that libraries have written themselves. ``audit`` only watches the calls.
"""

from .functions import cover
from .switch import auditing, divert, is_patched, patch, unpatch

__all__ = ["auditing", "cover", "divert", "is_patched", "patch", "unpatch"]
