"""The command line. Nothing here imports torch before it has to, so ``--help`` is instant.

``main`` reads the arguments, and ``run``, ``verify`` and ``selftest`` are the subcommands. Each
starts the user's ``program`` with ``startup/sitecustomize.py`` on its path. In the program's own
processes, that module waits for torch to be imported and then calls ``activate``.
"""
