"""Per-example derivatives of any module, by the fastest of three paths that proves right on it."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from sigmahat.core.calls import is_scripted
from sigmahat.core.examples import (
    Inputs,
    bytes_in,
    map_inputs,
    row_count,
    spans,
    take_rows,
    tensors_in,
)
from sigmahat.core.modes import differentiable_rnns
from sigmahat.core.network import call, duplicate, placed, tensors_of, trainable
from sigmahat.delta.rows import Dense, Rows, as_row, in_row_order
from sigmahat.delta.tape import Tape, UnsupportedError

_CPU_CHUNK_BYTES = 96 * 2**20

Pullback = Callable[[Tensor], Rows]
"""From directions in output space [R, n, width] to the derivatives along them."""
Path = Callable[[nn.Module, Inputs], tuple[Tensor, Pullback]]


def taped(module: nn.Module, inputs: Inputs) -> tuple[Tensor, Pullback]:
    with Tape(list(trainable(module).values()), row_count(inputs)) as tape:
        outputs = call(module, inputs)
    return outputs.detach(), lambda directions: tape.rows(outputs, directions)


def vectorised(module: nn.Module, inputs: Inputs) -> tuple[Tensor, Pullback]:
    weights = {name: weight.detach() for name, weight in trainable(module).items()}

    def one_example(example: Inputs, directions: Tensor) -> dict[str, Tensor]:
        batch = map_inputs(lambda tensor: tensor[None], example)
        pull = torch.func.vjp(lambda state: call(module, batch, state)[0], weights)[1]
        return torch.vmap(pull)(directions)[0]

    def pullback(directions: Tensor) -> Rows:
        # The fused attention kernels have no batching rule.
        with sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            values = torch.vmap(one_example, in_dims=(0, 1), out_dims=1)(inputs, directions)
        flat = (in_row_order(v, 2).reshape(*directions.shape[:2], -1) for v in values.values())
        return Rows([Dense(block) for block in flat])

    return call(module, inputs).detach(), pullback


def one_by_one(module: nn.Module, inputs: Inputs) -> tuple[Tensor, Pullback]:
    """Plain autograd, which suits every module and is the judge of the other paths."""
    weights = list(trainable(module).values())
    with differentiable_rnns(module):
        outputs = [call(module, take_rows(inputs, row))[0] for row in spans(row_count(inputs), 1)]

    def row(output: Tensor, direction: Tensor) -> Tensor:
        if not output.requires_grad:
            return torch.zeros_like(as_row(weights))
        grad = torch.autograd.grad
        parts = grad(output, weights, direction, retain_graph=True, materialize_grads=True)
        return as_row(part.to_dense() for part in parts)

    def pullback(directions: Tensor) -> Rows:
        values = [torch.stack(list(map(row, outputs, each))) for each in directions]
        return Rows([Dense(torch.stack(values))])

    return torch.stack(outputs).detach(), pullback


_PATHS: dict[str, Path] = {"taped": taped, "vectorised": vectorised, "one_by_one": one_by_one}


def _row_size(inputs: Inputs) -> int:
    return sum(tensor.shape[1:].numel() for tensor in tensors_in(inputs))


def differentiable(inputs: Inputs, module: nn.Module) -> Inputs:
    """A copy on the module's device: what inference mode made can't take part in autograd, and a
    model may change its inputs in place."""
    return map_inputs(torch.clone, placed(inputs, module))


class Derivatives:
    """A module in evaluation mode, with what is known about differentiating it."""

    def __init__(self, module: nn.Module, probe: Inputs, fastest: str = "taped") -> None:
        # The vectorised path swaps weights in and out, which no other thread may see.
        self.module = module = duplicate(module, share_weights=True)
        self.probe = differentiable(probe, module)
        self.weights = list(trainable(module).values())
        self.size = sum(weight.numel() for weight in self.weights)
        self.dtype, self.device = self.weights[0].dtype, self.weights[0].device
        self.probe_outputs, pullback = one_by_one(module, self.probe)
        self.width = self.probe_outputs.shape[1]
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(1, *self.probe_outputs.shape, generator=generator)
        self._probe_directions = noise.to(self.probe_outputs)
        self.probe_rows = pullback(self._probe_directions).dense()[0]
        if not self.probe_rows.isfinite().all():
            raise ValueError("The model's derivatives are NaN or infinite. Check its weights.")
        if not torch.allclose(one_by_one(module, self.probe)[0], self.probe_outputs, rtol=1e-3):
            raise ValueError(
                "The model is random even in evaluation mode. Pass training=self.training to "
                "functional dropout, and turn off other noise."
            )
        fastest = "one_by_one" if is_scripted(module) else fastest
        candidates = list(_PATHS)[list(_PATHS).index(fastest) : -1]
        self.path = next((name for name in candidates if self._agrees(_PATHS[name])), "one_by_one")

    def _agrees(self, path: Path) -> bool:
        try:
            rows = path(self.module, self.probe)[1](self._probe_directions).dense()[0]
        except (UnsupportedError, RuntimeError, ValueError, TypeError, IndexError):
            return False
        # Weight by weight: a fault in a layer with small derivatives must not hide behind the rest.
        sizes = [weight.numel() for weight in self.weights]
        tolerance = torch.finfo(self.dtype).eps ** 0.5
        rounding = 10 * torch.finfo(self.dtype).eps * self.probe_rows.norm()
        pairs = zip(rows.split(sizes, 1), self.probe_rows.split(sizes, 1), strict=True)
        return all((got - true).norm() <= tolerance * true.norm() + rounding for got, true in pairs)

    def at(self, inputs: Inputs) -> tuple[Tensor, Pullback]:
        """Raw outputs [n, width] in float64, and their pullback."""
        inputs = differentiable(inputs, self.module)
        try:
            outputs, pullback = _PATHS[self.path](self.module, inputs)
        except UnsupportedError:  # a branch that the probe did not take
            outputs, pullback = one_by_one(self.module, inputs)
        return outputs.double(), lambda directions: pullback(directions.to(self.dtype))

    @cached_property
    def activation_bytes(self) -> int:
        """For one example: what autograd holds on to, or the widest of its inputs and layers."""
        own = {t.untyped_storage().data_ptr() for t in tensors_of(self.module).values()}
        sizes, outputs = [], [bytes_in(self.probe)]

        def note(tensor: Tensor) -> Tensor:
            with suppress(RuntimeError):  # opaque tensors have no storage
                if tensor.untyped_storage().data_ptr() not in own:
                    sizes.append(tensor.numel() * tensor.element_size())
            return tensor.detach()

        def measure(layer: nn.Module, inputs: object, output: object) -> None:
            outputs.append(output.nbytes if isinstance(output, Tensor) else 0)

        with ExitStack() as hooks, torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
            for layer in self.module.modules():
                if not isinstance(layer, torch.jit.ScriptModule):
                    hooks.enter_context(layer.register_forward_hook(measure))
            call(self.module, self.probe)
        return (max(sum(sizes), *outputs) + self.probe_outputs.numel() * 32) // row_count(
            self.probe
        )

    @cached_property
    def layout(self) -> list[list[int]]:
        return self.at(self.probe)[1](self._probe_directions).layout

    @property
    def row_floats(self) -> int:
        """What one row takes, with its dense layers left as factors."""
        return sum(map(sum, self.layout))

    def chunks(
        self, directions: int, row_bytes: int, room: int, inputs: Inputs | None = None
    ) -> tuple[int, int]:
        """How many examples and directions fit in `room`, if a row needs `row_bytes` more. The
        `inputs` may be longer or of a finer resolution than the probe."""
        given, probed = (
            _row_size(e) for e in (self.probe if inputs is None else inputs, self.probe)
        )
        activations = self.activation_bytes * max(given, probed) // probed
        # Past the size of a CPU's cache, larger chunks are slower.
        cache = _CPU_CHUNK_BYTES if self.device.type == "cpu" else room
        per_row = activations + 2 * self.row_floats * self.dtype.itemsize + row_bytes
        per_example = 4 * activations  # patches repeat each input several times
        at_once = max(1, min(directions, (room // 16 - per_example) // per_row))
        cost = per_example + at_once * per_row
        return max(1, min(room // cost, max(32, cache // cost))), at_once
