"""``run --audit``: what the program's own checkpoint does wrong, found while it runs.

The results must be those of the unpatched run, bit for bit. So no engine of ours runs. torch's
code or a library's makes both passes of each call, and the audit only reads. ``places`` finds the
state that a call can reach, ``readings`` reads and compares it, ``passes`` follows one call, and
``ledger`` collects and prints the findings.
"""

from .ledger import describe, ledger
from .passes import Passes

__all__ = ["Passes", "describe", "ledger"]
