"""Seeded training loops, each run plain, on torch's checkpoint and on ours.

A cure for one program tends to break another, often only in a later step. So these loops cross what
a block does to its state with when, where and at which size it does so.

``specs`` turns a seed into a ``Spec``. ``states`` and ``programs`` turn that into a training loop,
and ``verdicts`` compares its three runs. To try the seeds from 0 to 999, from the project's root:

    PYTHONPATH=tests:repro python -m generated_loops 0 1000 [--device | --fit]

``fitted`` has the same loops without any checkpoint, for ``--fit``.
"""
