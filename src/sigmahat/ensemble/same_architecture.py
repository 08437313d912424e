"""Whether networks differ only in their weights and buffers, which are all that is stacked."""

from collections.abc import Sequence
from operator import itemgetter
from types import BuiltinFunctionType, FunctionType
from typing import Any

from torch import nn

from sigmahat.core.network import held_by, loose_tensors
from sigmahat.core.states import extra_states
from sigmahat.core.torch_internals import FORWARD_HOOKS, children_of

_TORCHS_OWN = set(vars(nn.Module()))


def numbers_in(module: nn.Module) -> list[Any]:
    """Those that it holds besides its weights and buffers."""
    plain = [value for value in held_by(module) if _is_plain(value) and not callable(value)]
    return [repr(plain), *extra_states(module), *(each.tolist() for each in loose_tensors(module))]


def is_comparable(module: nn.Module) -> bool:
    """Whether `alike` can tell: it has no hooks, and no settings but plain values."""
    return all(
        _is_plain(value) if name not in _TORCHS_OWN else not (name in FORWARD_HOOKS and value)
        for layer in module.modules()
        for name, value in vars(layer).items()
    )


def alike(template: Any, layers: Sequence[Any]) -> bool:
    """Quick enough to ask before each prediction."""
    if template is None:
        return not any(layers)
    own = vars(template)
    settings = itemgetter(*FORWARD_HOOKS, *own.keys() - _TORCHS_OWN)
    expected = type(template), len(own), len(children_of(template)), settings(own)
    try:
        return all(
            (type(each), len(vars(each)), len(children_of(each)), settings(vars(each))) == expected
            for each in layers
        ) and all(
            alike(child, [children_of(each)[name] for each in layers])
            for name, child in children_of(template).items()
        )
    except (KeyError, TypeError, ValueError, RuntimeError):  # missing, or now an array
        return False


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | FunctionType | BuiltinFunctionType | None)
