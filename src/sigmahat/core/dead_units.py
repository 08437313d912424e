"""Remove the units that an L2 penalty has driven to zero, which is often most of a network.

A unit is dead when its incoming and its outgoing weights are all negligible and the operations in
between keep zero at zero. It then adds nothing to any output, gradient or Jacobian.
"""

import threading
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.passes.shape_prop import ShapeProp
from torch.nn import functional

from sigmahat.core.calls import is_scripted
from sigmahat.core.inputs import Inputs, row_count, take_rows
from sigmahat.core.layouts import use_channels_last
from sigmahat.core.modes import evaluating
from sigmahat.core.network import duplicate, held_by, placed
from sigmahat.core.random_state import all_seeded
from sigmahat.core.trials import behave_alike

NEGLIGIBLE = 1e-6  # of the layer's largest weight

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_UNITWISE = {
    *(nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Dropout, nn.Identity),
    *(functional.relu, functional.leaky_relu, functional.elu, functional.gelu, functional.silu),
    *(functional.dropout, torch.relu, torch.tanh, "relu", "relu_", "tanh"),
}
_CHANNELWISE = {
    *(nn.MaxPool1d, nn.MaxPool2d, nn.AvgPool1d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.Dropout2d),
    *(functional.max_pool1d, functional.max_pool2d, functional.avg_pool1d, functional.avg_pool2d),
    functional.adaptive_avg_pool2d,
}
_RESHAPES = {nn.Flatten, torch.flatten, torch.reshape, "flatten", "view", "reshape"}


@dataclass(frozen=True)
class Shrunk:
    module: nn.Module
    units: dict[str, Tensor]
    """The units that remain, for each layer that lost some."""
    positions: dict[str, Tensor]
    """For each weight, the flat position of each of its elements in the original weight."""


def shrink(
    module: nn.Module, probe: Inputs, units: dict[str, Tensor] | None = None
) -> Shrunk | None:
    """A copy of the module without its dead units, or with just the given `units`.

    None when there is nothing to remove, or the copy would not give the same outputs on `probe`.
    The copy serves only the mode that the module is in.
    """
    if not isinstance(probe, Tensor) or not _has_dead_rows(module) or is_scripted(module):
        return None
    try:
        with all_seeded(0, next(module.parameters()).device):
            graph = _trace(module, placed(probe, module))
        links = _links(graph)
        # Given units were checked before, and this probe's outputs may happen to be near zero.
        floor = 1 if units else 0
        units = units or _live_units(graph, links)
        if not units:
            return None
        positions = _cut(graph, links, units)
        use_channels_last(graph, probe)
        plain, smaller = map(duplicate, (module, graph)) if module.training else (module, graph)
    except Exception:  # tracing runs the user's forward on proxies, which can fail in any way
        return None
    if not behave_alike(plain, smaller, probe, gradients=False, tolerance=1e-5, floor=floor):
        return None
    return Shrunk(graph, units, positions)


def _negligible(sizes: Tensor) -> Tensor:
    return sizes < NEGLIGIBLE * sizes.max()


def _incoming(layer: Any) -> Tensor:
    sizes = layer.weight.detach().abs().flatten(1).amax(1)
    return sizes if layer.bias is None else sizes.maximum(layer.bias.detach().abs())


def _has_dead_rows(module: nn.Module) -> bool:
    layers = (layer for layer in module.modules() if type(layer) in _LAYERS)
    return any(_negligible(_incoming(layer)).any() for layer in layers)


def _operation(graph: fx.GraphModule, node: fx.Node) -> Any:
    return type(graph.get_submodule(str(node.target))) if node.op == "call_module" else node.target


class _Tracer(fx.Tracer):
    """Tracing takes over the calls of all modules in the process, even those of other threads."""

    def __init__(self) -> None:
        super().__init__()
        self._thread = threading.get_ident()

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return forward(*args, **kwargs)
        return super().call_module(m, forward, args, kwargs)


def _numbers(module: nn.Module) -> list[float]:
    return [value for value in held_by(module) if isinstance(value, int | float)]


def _trace(module: nn.Module, probe: Inputs) -> fx.GraphModule:
    """The module's graph, with each way of flattening rewritten to one that fits any width."""
    traced = duplicate(module)
    graph = fx.GraphModule(traced, _Tracer().trace(traced))
    if _numbers(traced) != _numbers(module):
        raise ValueError("The graph would stop a count that forward keeps.")
    if len(dict(graph.named_parameters())) != len(dict(module.named_parameters())):
        raise ValueError("The graph leaves out some weights.")
    with torch.no_grad(), evaluating(graph):
        ShapeProp(graph).propagate(take_rows(probe, torch.arange(min(2, row_count(probe)))))
    for node in graph.graph.nodes:
        if _operation(graph, node) in _RESHAPES:
            source = node.args[0]
            before, after = source.meta["tensor_meta"].shape, node.meta["tensor_meta"].shape
            if after == (before[0], before[1:].numel()):
                node.op, node.target = "call_method", "flatten"
                node.args, node.kwargs = (source, 1), {}
                node.meta["flattens"] = True
    for node in reversed(graph.graph.nodes):  # the sizes that only those reshapes asked for
        if not node.users and node.meta.get("type") in (int, torch.Size):
            graph.graph.erase_node(node)
    graph.recompile()
    return graph


def _links(graph: fx.GraphModule) -> dict[str, str]:
    """For each layer whose units feed exactly one other layer, one to one, that layer."""
    uses = Counter(id(weight) for _, weight in graph.named_parameters(remove_duplicate=False))
    for node in graph.graph.nodes:
        if node.op == "call_module":
            uses.update(id(weight) for weight in graph.get_submodule(node.target).parameters())
        elif node.op == "get_attr":
            owner, _, name = node.target.rpartition(".")
            uses[id(getattr(graph.get_submodule(owner), name))] += 1

    def is_private_layer(node: fx.Node) -> bool:
        if _operation(graph, node) not in _LAYERS:
            return False
        layer = graph.get_submodule(str(node.target))
        # Registered once and called once.
        private = all(uses[id(weight)] == 2 for weight in layer.parameters())
        return private and getattr(layer, "groups", 1) == 1

    links = {}
    for producer in filter(is_private_layer, graph.graph.nodes):
        node, spatial = producer, _operation(graph, producer) is not nn.Linear
        while len(node.users) == 1:
            (node,) = node.users
            operation = _operation(graph, node)
            if is_private_layer(node):
                if spatial == (operation is not nn.Linear):
                    links[str(producer.target)] = str(node.target)
                break
            if spatial and node.meta.get("flattens"):
                spatial = False
            elif operation not in _UNITWISE and not (spatial and operation in _CHANNELWISE):
                break
    return links


def _live_units(graph: fx.GraphModule, links: dict[str, str]) -> dict[str, Tensor]:
    units = {}
    for producer, consumer in links.items():
        incoming = _incoming(graph.get_submodule(producer))
        weight = graph.get_parameter(f"{consumer}.weight").detach()
        outgoing = weight.abs().reshape(len(weight), len(incoming), -1).amax((0, 2))
        dead = _negligible(incoming) & _negligible(outgoing)
        if dead.any():
            units[producer] = (~dead).nonzero().flatten().cpu()
    return units


def _cut(
    graph: fx.GraphModule, links: dict[str, str], units: dict[str, Tensor]
) -> dict[str, Tensor]:
    weights = dict(graph.named_parameters())
    positions = {name: torch.arange(w.numel()).view(w.shape) for name, w in weights.items()}
    for producer, live in units.items():
        width = len(weights[f"{producer}.weight"])
        for name in {f"{producer}.weight", f"{producer}.bias"} & positions.keys():
            positions[name] = positions[name][live]
        name = f"{links[producer]}.weight"
        positions[name] = positions[name].unflatten(1, (width, -1))[:, live].flatten(1, 2)
    for name, weight in weights.items():
        positions[name] = positions[name].to(weight.device)
        weight.data = weight.data.take(positions[name])
    return positions
