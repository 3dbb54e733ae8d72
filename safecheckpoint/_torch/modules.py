"""The tables in which ``nn.Module`` keeps its parameters, buffers, children and hooks."""

from __future__ import annotations

from collections.abc import Iterable
from operator import attrgetter
from types import ModuleType
from typing import Any

from torch import nn

MODULE_INTERNALS = frozenset(vars(nn.Module()))
BUFFERS = "_buffers"
COMPILED_CALL = "_compiled_call_impl"  # the attribute that ``module.compile()`` sets
COMPILED_FUNCTION = "_torchdynamo_orig_callable"  # an attribute of what ``torch.compile`` returns
module_tables = attrgetter("__dict__", "_parameters", "_buffers", "_modules")
children_of = attrgetter("_modules")
parameters_of, buffers_of = attrgetter("_parameters"), attrgetter("_buffers")
forward_pre_hooks = attrgetter("_forward_pre_hooks")
forward_hooks = attrgetter("_forward_hooks")
_cleanup_hooks = attrgetter("_forward_hooks_always_called")
_HOOK_TABLES = [name for name in MODULE_INTERNALS if "hooks" in name]
_CALL_HOOKS = (
    "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks",
    "_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs", "_forward_hooks_always_called",
)  # fmt: skip
_call_hooks = attrgetter(*_CALL_HOOKS)


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    return [getattr(module, name) for name in _HOOK_TABLES]


def call_hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """The hook tables that a call of the module reads.

    If all are empty, only the tables of forward hooks and forward pre-hooks are returned, since
    only a hook added there could begin to matter.
    """
    tables = _call_hooks(module)
    return list(tables if any(tables) else tables[:2])


def global_hook_tables() -> list[dict[int, Any]]:
    """The tables of global hooks, which a call of any module reads."""
    variables = vars(nn.modules.module)
    return [variables[f"_global{name}"] for name in _CALL_HOOKS if f"_global{name}" in variables]


def parametrizations_cache(module: nn.Module) -> tuple[ModuleType, tuple[str, ...]] | None:
    """The globals in which ``parametrize.cached()`` keeps this module's weights, if it has any."""
    is_parametrized = "parametrizations" in children_of(module)
    return (nn.utils.parametrize, ("_cache", "_cache_enabled")) if is_parametrized else None


def has_cleanup_hooks(modules: Iterable[nn.Module]) -> bool:
    """Whether an ``always_call`` forward hook exists. torch runs those only for an Exception."""
    return bool(nn.modules.module._global_forward_hooks_always_called) or any(
        map(_cleanup_hooks, modules)
    )


def has_users_forward_hook(module: nn.Module) -> bool:
    """Whether the module has a forward hook that is not torch's own.

    Such a hook may collect features or count calls.
    """
    owners = (str(getattr(hook, "__module__", "")) for hook in forward_hooks(module).values())
    return not all(owner.startswith("torch.") for owner in owners)


def has_forward_pre_hooks(module: nn.Module) -> bool:
    """Whether there is a forward pre-hook on the module, on its ``_orig_mod``, or globally."""
    inner = getattr(module, "_orig_mod", module)
    return bool(forward_pre_hooks(module) or forward_pre_hooks(inner) or global_pre_hooks())


def keeps_statistics(kind: type) -> bool:
    """Whether the class is BatchNorm or the like, whose buffers no code branches on."""
    return issubclass(kind, nn.modules.batchnorm._NormBase)


def is_compiled(kind: type) -> bool:
    """Whether the class is the wrapper that ``torch.compile`` puts around a module."""
    return kind.__name__ == "OptimizedModule"


def has_compiled_call(module: nn.Module) -> bool:
    """Whether the module is a ``torch.compile`` wrapper, or ``module.compile()`` was called."""
    return is_compiled(type(module)) or vars(module).get(COMPILED_CALL) is not None


def global_pre_hooks() -> dict[Any, Any]:
    return nn.modules.module._global_forward_pre_hooks


def is_scripted(module: nn.Module) -> bool:
    """Whether this is a ScriptModule. It goes by class name, as torch is removing TorchScript."""
    return any(kind.__name__ == "ScriptModule" for kind in type(module).__mro__)
