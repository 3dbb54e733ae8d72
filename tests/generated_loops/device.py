"""The second device, made fit for runs that fail.

On a backend written in Python, an exception that leaves an unpack hook aborts the process: torch
calls the backend's Python code while that exception is still pending. Both checkpoints raise from
their unpack hooks, and many of these loops are meant to make them do so.

So the hook's exception is put aside, and the hook returns None. torch rejects that with an error
of its own, which ends the backward safely, and the run then reports the first exception.
"""

import contextlib
import sys

import torch

_errors_put_aside = []


def install():
    """Return the device's name. This exits with status 77 if there is no device to be had."""
    if torch.cuda.is_available():
        return "cuda"
    import second_device

    second_device.pretend()
    put_unpack_errors_aside()
    return second_device.NAME


def put_unpack_errors_aside():
    push_hooks = torch._C._autograd._push_saved_tensors_default_hooks

    def push_guarded_hooks(pack, unpack):
        def guarded_unpack(packed):
            try:
                return unpack(packed)
            except Exception as error:
                _errors_put_aside.append(error)
                return None

        push_hooks(pack, guarded_unpack)

    torch._C._autograd._push_saved_tensors_default_hooks = push_guarded_hooks
    # Our own modules looked the function up when they were imported.
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("safecheckpoint."):
            for name, value in list(vars(module).items()):
                if value is push_hooks:
                    setattr(module, name, push_guarded_hooks)


@contextlib.contextmanager
def original_errors():
    """Raise what an unpack hook raised, in place of torch's complaint about the None."""
    try:
        yield
    except TypeError:
        if _errors_put_aside:
            raise _errors_put_aside[0] from None
        raise
    finally:
        _errors_put_aside.clear()
