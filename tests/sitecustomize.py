"""Runs at the start of each interpreter that a test starts, as this folder is on its path.

The collector walks torch's objects again and again while it is imported, and once more at exit.
That is half the time of a short process. Tests of the exit itself leave this folder off the path.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
