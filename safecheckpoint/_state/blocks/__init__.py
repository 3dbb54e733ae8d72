"""Reading the state of modules, at a cost that follows what a call uses and not what it can reach.

``block.py`` says where the state of some modules is, and ``reading.py`` reads it. ``model.py`` cuts
a large model into blocks, and ``step.py`` decides which of those a call must read.
"""
