"""The monkeypatch."""

from .switch import is_patched, patch, unpatch

__all__ = ["is_patched", "patch", "unpatch"]
