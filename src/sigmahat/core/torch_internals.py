"""All that sigmahat uses of torch's private interface.

`tests/core/test_torch_internals.py` checks each part, and that no other file reaches past these.
"""

from collections.abc import Callable
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import batchnorm, module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map_only, tree_unflatten

__all__ = [
    "TorchDispatchMode",
    "TreeSpec",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
]

# ---- Modules. The public ways are generators, too slow for small predictions, and skip repeats.

CHILDREN = "_modules"
FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")

children_of: Callable[[Any], dict[str, Any]] = attrgetter(CHILDREN)
own_weights: Callable[[Any], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[Any], dict[str, Any]] = attrgetter("_buffers")
pre_hooks_of: Callable[[Any], dict[int, Any]] = attrgetter(FORWARD_HOOKS[1])
forward_hooks_of = attrgetter(*FORWARD_HOOKS)
later_hooks_of = attrgetter(FORWARD_HOOKS[0], *_BACKWARD_HOOKS)
"""All kinds but those that run before `forward`."""
_global_hooks = attrgetter(*(f"_global{name}" for name in (*FORWARD_HOOKS, *_BACKWARD_HOOKS)))

BatchOrInstanceNorm = batchnorm._NormBase


def has_global_hooks() -> bool:
    return any(_global_hooks(module))


def uncompiled(model: nn.Module) -> nn.Module:
    """What is inside torch.compile's wrapper."""
    return getattr(model, "_orig_mod", model)


# ---- Tensors

ignoring_subclasses = torch._C.DisableTorchFunctionSubclass


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def writes_to(tensor: Tensor) -> int:
    """A count that rises whenever it, or a view of it, is changed in place."""
    return tensor._version


def without_values(kind: type, shape: Any, **properties: Any) -> Any:
    """An instance of a subclass of Tensor that has a shape, a type and a device, and no storage."""
    return Tensor._make_wrapper_subclass(kind, shape, **properties)


# ---- Training

fused_adam, fused_adamw = torch._fused_adam_, torch._fused_adamw_
lerp_each = torch._foreach_lerp_

NO_WORKERS_YET = {"_iterator": None}
"""For the attributes of a DataLoader's copy, which must not share the original's workers."""


def load_compiler() -> None:
    """Optimisers and `torch.func` would on first use, which takes a second in each forked job."""
    import_module("torch._dynamo")
