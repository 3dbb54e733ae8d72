"""Not a fault: the second device that two of the scripts, and the accelerator tests, run on.

It is CUDA where there is a GPU. Elsewhere it is a backend written in Python, whose tensors wrap
CPU tensors. The autograd engine gives that backend a real thread, which is what the faults need.
"""

import sys

import torch

SKIPPED = 77
NAME = "pretend"


class Pretend(torch.Tensor):
    """Claims to live on the device, and runs every operator on the CPU tensor inside."""

    transfers = 0  # to the CPU; on a real device each would wait for it

    @staticmethod
    def __new__(cls, inside):
        layout = {"strides": inside.stride(), "storage_offset": inside.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, inside.shape, dtype=inside.dtype, device=f"{NAME}:0", **layout
        )
        tensor.inside = inside
        return tensor

    def __repr__(self):
        return f"Pretend({self.inside!r})"

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        from torch.utils._pytree import tree_map_only

        inner_args, options = tree_map_only(cls, lambda t: t.inside, (args, dict(kwargs or {})))
        leaves_device = options.get("device") == torch.device("cpu")
        cls.transfers += leaves_device or operator is torch.ops.aten._local_scalar_dense.default
        if options.get("device") is not None:
            options["device"] = "cpu"
        result = operator(*inner_args, **options)
        if result is inner_args[0]:
            return args[0]
        return result if leaves_device else tree_map_only(torch.Tensor, cls, result)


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

    generator = None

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
        self.generator = torch.Generator().manual_seed(seed)

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    def rand(self, shape):
        """Draws from the device's own random stream."""
        return Pretend(torch.rand(shape, generator=self.generator))


def pretend():
    """Install the Python backend, before the first backward. Return (to_device, to_cpu)."""
    try:
        from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
    except ImportError:
        print("skipped: this torch has no backends in Python, and there is no GPU")
        sys.exit(SKIPPED)
    backend = _Backend()
    backend.manual_seed_all(0)
    _setup_privateuseone_for_python_backend(NAME, backend_module=backend)
    return _Cross.apply, _Cross.apply


def movers():
    """Return (to_device, to_cpu), both differentiable."""
    return (torch.Tensor.cuda, torch.Tensor.cpu) if torch.cuda.is_available() else pretend()
