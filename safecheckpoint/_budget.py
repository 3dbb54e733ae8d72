"""Pickles written by release 0.1.0 name these objects by this path, so it must stay."""

from ._saved.budget import Budget, budget

__all__ = ["Budget", "budget"]
