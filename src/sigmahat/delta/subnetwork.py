"""The part of a model that the Delta method works on: the chosen weights, less the dead ones."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from sigmahat.core.choices import require_choice
from sigmahat.core.dead_units import Shrunk, shrink
from sigmahat.core.inputs import Inputs, probe_of, tensors_in
from sigmahat.core.layouts import use_channels_last
from sigmahat.core.network import outputs_for, trainable
from sigmahat.core.placement import require_batch_axis
from sigmahat.core.torch_internals import BatchOrInstanceNorm, TorchDispatchMode, tree_leaves
from sigmahat.delta.derivatives import Derivatives
from sigmahat.delta.rows import as_row, as_weights

ALL = slice(None)
_DEAD_SHARE = 1e-10  # the most that dropped weights may hold of a layer's squared derivative
_NORMALISATIONS = (BatchOrInstanceNorm, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def choose_weights(module: nn.Module, choice: str | Sequence[str], inputs: Inputs) -> None:
    """Freeze all but `all`, the `last_layer`, or the named modules and weights."""
    if choice == "all":
        return
    if choice == "last_layer":
        chosen = list(_last_layer(module, probe_of(inputs)).parameters(recurse=False))
    else:
        known = {name: list(part.parameters()) for name, part in module.named_modules() if name}
        known |= {name: [weight] for name, weight in module.named_parameters()}
        names = [choice] if isinstance(choice, str) else choice
        for name in names:
            require_choice("module or weight", name, [key for key in known if known[key]])
        chosen = [weight for name in names for weight in known[name]]
    if not chosen:
        raise ValueError("weights= names nothing. Pass 'all', 'last_layer' or module names.")
    kept = set(map(id, chosen))
    for weight in module.parameters():
        weight.requires_grad_(id(weight) in kept)


def _last_layer(module: nn.Module, probe: Inputs) -> nn.Module:
    """The last to run, which need not be the last to be defined."""
    finished: list[nn.Module] = []
    owners = [part for part in module.modules() if list(part.parameters(recurse=False))]
    scripted = [part for part in owners if isinstance(part, torch.jit.ScriptModule)]
    with ExitStack() as watchers:
        for owner in owners:
            if owner not in scripted:
                hook = owner.register_forward_hook(lambda part, *_: finished.append(part))
                watchers.enter_context(hook)
        if scripted:
            watchers.enter_context(_WeightUses(scripted, finished))
        outputs_for(module, probe)
    leaves = [part for part in finished if not list(part.children())]
    return (leaves or finished or owners)[-1]


class _WeightUses(TorchDispatchMode):
    """Notes a layer whenever its weights are used, for scripts, which take no hooks."""

    def __init__(self, layers: Sequence[nn.Module], used: list[nn.Module]) -> None:
        super().__init__()
        self._weights = [(w, layer) for layer in layers for w in layer.parameters(recurse=False)]
        self._used = used

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = set(map(id, tree_leaves((args, kwargs))))
        self._used += [layer for weight, layer in self._weights if id(weight) in given]
        return func(*args, **kwargs or {})


@dataclass(eq=False)
class Subnetwork:
    module: nn.Module
    """The whole model, in which just the chosen weights require gradients."""
    units: dict[str, Tensor]
    live: Tensor | slice
    """Where the coordinates of a row lie among all the chosen weights."""
    path: str
    """The fastest way to differentiate that proved right on the training data."""
    _derivatives: Derivatives | None = None
    _checked_axes: set[tuple[int, ...]] = field(init=False, default_factory=set)

    @cached_property
    def weights(self) -> Tensor:
        """All the chosen weights as one row."""
        return as_row(weight.detach() for weight in trainable(self.module).values())

    @classmethod
    def find(cls, module: nn.Module, inputs: Inputs) -> "Subnetwork":
        require_batch_axis(module, inputs)
        probe = probe_of(inputs)
        use_channels_last(module, probe)
        whole = Derivatives(module, probe)
        if shrunk := shrink(module, probe):
            live = _live_coordinates(module, shrunk)
            squares = whole.probe_rows().dense()[0].double().square()
            sizes, totals = [weight.numel() for weight in whole.weights], squares.sum(0)
            parts = zip(
                totals.index_fill(0, live, 0).split(sizes), totals.split(sizes), strict=True
            )
            if all(dropped.sum() <= _DEAD_SHARE * every.sum() for dropped, every in parts):
                smaller = Derivatives(shrunk.module.eval(), probe)
                return cls(module, shrunk.units, live, smaller.path, smaller)
        return cls(module, {}, ALL, whole.path, whole)

    def derivatives(self, inputs: Inputs) -> Derivatives:
        """Of the model without its dead units. A saved fit holds no examples to probe the model
        with, so after loading the first inputs serve."""
        if (axes := tuple(each.ndim for each in tensors_in(inputs))) not in self._checked_axes:
            require_batch_axis(self.module, inputs)
            self._checked_axes.add(axes)
        if self._derivatives is None:
            module, probe = self.module, probe_of(inputs)
            use_channels_last(module, probe)
            if self.units:
                shrunk = shrink(module, probe, self.units)
                assert isinstance(self.live, Tensor)
                if not shrunk or not _live_coordinates(module, shrunk).equal(self.live):
                    raise ValueError("The model's forward has changed since the fit. Fit again.")
                module = shrunk.module.eval()
            self._derivatives = Derivatives(module, probe, fastest=self.path)
        return self._derivatives

    @cached_property
    def size(self) -> int:
        return sum(map(torch.numel, trainable(self.module).values()))

    @property
    def live_size(self) -> int:
        return len(self.live) if isinstance(self.live, Tensor) else self.size

    def drawn_weights(self) -> Tensor:
        """The live weights, with zeros for those whose start makes no difference: normalisation
        layers start the same every time, and in the last layer the loss is convex."""
        layers = [layer for layer in self.module.modules() if isinstance(layer, _NORMALISATIONS)]
        assert self._derivatives
        last = _last_layer(self.module, self._derivatives.probe)
        settled = {id(w) for layer in (*layers, last) for w in layer.parameters(recurse=False)}
        weights = trainable(self.module).values()
        return as_row(w.detach() * (id(w) not in settled) for w in weights)[self.live]

    @cached_property
    def squared_norm(self) -> float:
        weights = (weight.detach() for weight in trainable(self.module).values())
        return sum(float(weight.norm(dtype=torch.float64)) ** 2 for weight in weights)


def _live_coordinates(module: nn.Module, shrunk: Shrunk) -> Tensor:
    chosen = trainable(module)
    size = sum(weight.numel() for weight in chosen.values())
    numbers = torch.arange(size, device=next(module.parameters()).device)[None]
    places = dict(zip(chosen, as_weights(numbers, chosen.values()), strict=True))
    # The shrunk graph may list its weights in another order.
    return as_row(places[name].take(shrunk.positions[name]) for name in trainable(shrunk.module))
