"""Do the forward and the recompute agree? This is the net under every cause that nobody listed.

``choose.py`` decides what to compare, and ``check.py`` takes the forward's samples. ``verdict.py``
compares the passes, and ``messages.py`` explains a difference. ``trace.py`` is ``debug=True``.
"""
