"""Pickles written by release 0.1.0 name these classes by this path, so it must stay."""

from ._base.errors import CheckpointError, CheckpointWarning, ReentrantDepthError, Site

__all__ = ["CheckpointError", "CheckpointWarning", "ReentrantDepthError", "Site"]
