"""What both generations of FSDP do to a module and to its outputs."""

from __future__ import annotations

import functools

from torch import Tensor, nn


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP may free the module's weights as soon as its forward has returned."""
    return any(getattr(part, "_is_fsdp_managed_module", False) for part in module.modules())


def is_flat_parameter(tensor: Tensor) -> bool:
    """Whether this may be an FSDP1 flat parameter. Any subclass of Parameter counts.

    FSDP1 gives each module new views of a flat parameter in each pass.
    """
    is_subclass = isinstance(tensor, nn.Parameter) and type(tensor) is not nn.Parameter
    return is_subclass or getattr(tensor, "_is_flat_param", False)


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside a wrapper of FSDP's, which gathers weights and must not be recomputed."""
    return dict(module.named_children()).get("_fsdp_wrapped_module", module)


def is_sharding_hook(hook: object) -> bool:
    """Whether a tensor hook is FSDP's, which only detects the backward and reads no gradient."""
    function = hook.func if isinstance(hook, functools.partial) else hook
    return str(getattr(function, "__module__", "")).startswith("torch.distributed.fsdp")
