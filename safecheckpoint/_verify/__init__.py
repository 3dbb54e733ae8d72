"""Does checkpointing change what this program computes?

The program is run in three *ways* from the same state: with checkpointing off, with torch's
checkpoint and with ours. The run without checkpointing is the truth.

- ``recorder`` watches one run. After each step it has ``observer`` find and name the model's
  tensors and ``attributes``, and ``sketch`` reduce each to a few numbers. ``records`` holds them.
- ``compare`` finds what differs between two runs, and ``runs`` repeats them until that is sure.
  ``judge`` turns it into a ``verification``, and ``judge_fit`` does so for ``verify --fit``.
  ``no_verdict`` has the reasons for which the runs may prove nothing.
- ``step`` makes the runs in this process, with ``rollback`` between them. The command line makes
  them in child processes, and needs only the modules that do not import torch.
"""
