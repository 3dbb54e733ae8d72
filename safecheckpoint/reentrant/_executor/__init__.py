"""The executor: it runs nested backward calls in a loop, where torch's engine would recurse.

A generator backward yields a *request* for a nested ``grad`` or ``backward``. The request's graph
may hold more ``reentrant.Function`` nodes, called *stops*. If torch's engine ran a stop, the stack
would grow by one level. So the engine runs only the *pieces* of the graph between the stops, and
the loop runs each stop itself.

- ``loop`` keeps the waiting backwards on a list, and resumes the last one.
- ``graph`` reads a request's graph, and ``schedule`` cuts it into a ``plan``.
- ``run`` carries a plan out.
- ``node`` does for a stop what the engine would have done around its backward.
"""
