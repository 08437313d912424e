"""Whether a shortcut computes what the module does as written, in the mode that it is in."""

from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from sigmahat.core.inputs import Inputs, map_inputs, tensors_in
from sigmahat.core.modes import differentiating
from sigmahat.core.network import call, gradient_of, placed, trainable
from sigmahat.core.random_state import all_seeded, random_state

_DRAWS = 12  # for a forward that draws, and so may take another way each time
_DROPOUTS = {functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d}
_DROPOUTS |= {functional.alpha_dropout, functional.feature_alpha_dropout}

_verdicts: WeakKeyDictionary[nn.Module, dict[Hashable, bool]] = WeakKeyDictionary()


def verdict(trial: Callable[[nn.Module, Inputs], bool], module: nn.Module, probe: Inputs) -> bool:
    """The trial's result, which is kept for the module in this mode and for these shapes."""
    case = trial, module.training, *(tensor.shape for tensor in tensors_in(probe))
    if case not in (verdicts := _verdicts.setdefault(module, {})):
        verdicts[case] = trial(module, probe)
    return verdicts[case]


def behave_alike(
    plain: nn.Module,
    shortcut: nn.Module,
    probe: Inputs,
    *,
    gradients: bool,
    tolerance: float = 1e-3,
    floor: float = 0,
) -> bool:
    """Both are run, so in training mode pass copies. The random generators are left as they were.
    An error counts relative to the size of the right result plus `floor`."""
    try:
        for seed in range(_DRAWS):
            expected, draws = _run(plain, probe, seed, gradients)
            for result, right in zip(
                _run(shortcut, probe, seed, gradients)[0], expected, strict=True
            ):
                allowed = tolerance * (right.norm() + floor)
                if result.shape != right.shape or not (result - right).norm() <= allowed:
                    return False
            if not draws:
                break
    except Exception:  # the user's forward met a stand-in or a layout, and can fail in any way
        return False
    return True


def _run(module: nn.Module, probe: Inputs, seed: int, gradients: bool) -> tuple[list[Tensor], bool]:
    """Its results, and whether it drew random numbers."""
    device = next(module.parameters()).device
    with differentiating(), torch.set_grad_enabled(gradients), all_seeded(seed, device):
        inputs, before = map_inputs(torch.clone, placed(probe, module)), random_state(device)
        with _SteadyDropout():
            results = [outputs := call(module, inputs)]
            if gradients:  # along no special direction, which a normalisation could cancel
                direction = torch.arange(outputs.numel()).sin().to(outputs).view_as(outputs)
                results.append(gradient_of((outputs * direction).sum(), trainable(module).values()))
        return [result.detach() for result in results], random_state(device) != before


class _SteadyDropout(TorchFunctionMode):
    """A mask depends on a layer's width and layout even with one seed, so a factor stands in."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS and kwargs.get("training") and kwargs.get("p"):
            return args[0].mul_(0.9) if kwargs.get("inplace") else args[0] * 0.9
        if func is torch.dropout and len(args) == 3 and args[1] and args[2]:
            return args[0] * 0.9
        return func(*args, **kwargs)
