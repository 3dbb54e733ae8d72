"""Runs at the start of each interpreter that a test starts, as this folder is on its path.

While torch is imported, the collector walks its objects again and again. That is a quarter of the
time of a short process.
"""

import gc

gc.set_threshold(200_000)
