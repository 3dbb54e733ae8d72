"""Do the forward and the recompute agree? This is the net under every cause that nobody listed.

``choose.py`` decides what to compare, ``samples.py`` holds a few values of each, and ``verdict.py``
compares them. ``deferred.py`` makes that wait for the end of the backward on an accelerator.
``probe.py`` tells uninitialised padding from a real difference, and ``trace.py`` is ``debug=True``.
"""
