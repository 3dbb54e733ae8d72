"""Not a fault: the second device that two of the scripts, and the accelerator tests, run on.

It is CUDA where there is a GPU. Elsewhere it is a backend written in Python, whose tensors wrap
CPU tensors. The autograd engine gives that backend a real thread, which is what the faults need.
"""

import contextlib
import functools
import sys

import torch

SKIPPED = 77
NAME = "pretend"
_stream = torch.Generator().manual_seed(0)  # the device's own random stream
_kernels = []  # They stay registered for as long as their library lives.


class Pretend(torch.Tensor):
    """Claims to live on the device, and runs every operator on the CPU tensor inside."""

    transfers = 0  # to the CPU; on a real device each would wait for it
    operators = None  # if it is a list, it gets each operator with its arguments

    @staticmethod
    def __new__(cls, inside):
        layout = {"strides": inside.stride(), "storage_offset": inside.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, inside.shape, dtype=inside.dtype, device=f"{NAME}:0", **layout
        )
        tensor.inside = inside
        return tensor

    def untyped_storage(self):
        """As on a real device, views and aliases have the same one."""
        return self.inside.untyped_storage()

    def __repr__(self):
        return f"Pretend({self.inside!r})"

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run(operator, *args, **(kwargs or {}))


def _run(operator, *args, **kwargs):
    from torch.utils._pytree import tree_map_only

    if Pretend.operators is not None:
        Pretend.operators.append((operator, args))
    inner_args, options = tree_map_only(Pretend, lambda t: t.inside, (args, kwargs))
    leaves_device = options.get("device") == torch.device("cpu")
    Pretend.transfers += leaves_device or operator is torch.ops.aten._local_scalar_dense.default
    if options.get("device") is not None:
        options["device"] = "cpu"
    draws = torch.Tag.nondeterministic_seeded in operator.tags
    with _own_stream() if draws else contextlib.nullcontext():
        result = operator(*inner_args, **options)
    if result is inner_args[0]:
        return args[0]
    return result if leaves_device else tree_map_only(torch.Tensor, Pretend, result)


@contextlib.contextmanager
def _own_stream():
    """Make CPU kernels draw from the device's stream, and leave the CPU's where it is."""
    cpu_state = torch.get_rng_state()
    torch.set_rng_state(_stream.get_state())
    try:
        yield
    finally:
        _stream.set_state(torch.get_rng_state())
        torch.set_rng_state(cpu_state)


def _autocast(operator, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME)
    with torch.autocast(NAME, enabled=False):
        return operator(*(a.to(dtype) if isinstance(a, Pretend) else a for a in args), **kwargs)


class _Cross(torch.autograd.Function):
    """Moves a tensor to the other device, and its gradient back."""

    @staticmethod
    def forward(ctx, tensor):
        return tensor.cpu() if isinstance(tensor, Pretend) else Pretend(tensor.detach().clone())

    @staticmethod
    def backward(ctx, gradient):
        return _Cross.apply(gradient)


class _Backend:
    """``torch.pretend``: the calls that torch makes on a device's module."""

    _initialized = True
    device = staticmethod(contextlib.nullcontext)
    is_capturing = False  # Set it to pretend that a graph is being captured.

    def is_available(self):
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False

    def current_device(self):
        return 0

    def device_count(self):
        return 1

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def manual_seed_all(self, seed):
        _stream.manual_seed(seed)

    def is_current_stream_capturing(self):
        return self.is_capturing

    def get_rng_state(self, device=None):
        if self.is_capturing:  # as CUDA does before torch 2.14
            raise RuntimeError("the random state cannot be read during a capture")
        return _stream.get_state()

    def set_rng_state(self, state, device=None):
        _stream.set_state(state)


def pretend():
    """Install the Python backend, before the first backward. Return (to_device, to_cpu)."""
    try:
        from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
    except ImportError:
        print("skipped: this torch has no backends in Python, and there is no GPU")
        sys.exit(SKIPPED)
    _setup_privateuseone_for_python_backend(NAME, backend_module=_Backend())
    # These have no tensor among their arguments, so the subclass would not see them.
    aten, library = torch.ops.aten, torch.library.Library("aten", "IMPL")
    for factory in (
        aten.arange.default,
        aten.arange.start,
        aten.arange.start_step,
        aten.empty.memory_format,
        aten.empty_strided.default,
    ):
        library.impl(factory, functools.partial(_run, factory), "PrivateUse1")
    # Autocast needs kernels too. Casting for these two is enough for the tests.
    others = torch.library.Library("_", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for operator in (aten.linear.default, aten.scaled_dot_product_attention.default):
        library.impl(operator, functools.partial(_autocast, operator), "AutocastPrivateUse1")
    _kernels.extend([library, others])
    return _Cross.apply, _Cross.apply


def movers():
    """Return (to_device, to_cpu), both differentiable."""
    return (torch.Tensor.cuda, torch.Tensor.cpu) if torch.cuda.is_available() else pretend()
