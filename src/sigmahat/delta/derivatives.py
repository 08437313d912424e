"""Per-example derivatives of any module, by the fastest of three paths that proves right on it."""

import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from sigmahat.core.calls import is_scripted
from sigmahat.core.inputs import (
    Inputs,
    bytes_in,
    map_inputs,
    row_count,
    spans,
    spread_rows,
    take_rows,
    tensors_in,
)
from sigmahat.core.modes import differentiable_rnns
from sigmahat.core.network import call, duplicate, placed, shaped_outputs, tensors_of, trainable
from sigmahat.delta.rows import Dense, Rows, in_row_order
from sigmahat.delta.tape import Tape, UnsupportedError, Use

_CPU_CHUNK_BYTES = 96 * 2**20
_MANY_WEIGHTS = 2**21  # beyond which the paths are tried on two examples


@dataclass(frozen=True)
class Pullback:
    """From directions in output space [R, n, width] to the derivatives along them."""

    rows: Callable[[Tensor], Rows]
    uses: Callable[[Tensor], list[Use]] | None = None
    """On the tape, the same derivatives before any are multiplied out."""

    def __call__(self, directions: Tensor) -> Rows:
        return self.rows(directions)


Path = Callable[[nn.Module, Inputs], tuple[Tensor, Pullback]]


def taped(module: nn.Module, inputs: Inputs) -> tuple[Tensor, Pullback]:
    with Tape(list(trainable(module).values()), row_count(inputs)) as tape:
        outputs = call(module, inputs)
    return outputs.detach(), Pullback(partial(tape.rows, outputs), partial(tape.uses, outputs))


def vectorised(module: nn.Module, inputs: Inputs) -> tuple[Tensor, Pullback]:
    weights = {name: weight.detach() for name, weight in trainable(module).items()}

    def one_example(example: Inputs, directions: Tensor) -> dict[str, Tensor]:
        batch = map_inputs(lambda tensor: tensor[None], example)
        pull = torch.func.vjp(lambda state: call(module, batch, state)[0], weights)[1]
        return torch.vmap(pull)(directions)[0]

    def pullback(directions: Tensor) -> Rows:
        directions = directions.to(outputs)
        # The fused attention kernels have no batching rule.
        with sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            values = torch.vmap(one_example, in_dims=(0, 1), out_dims=1)(inputs, directions)
        flat = (in_row_order(v, 2).reshape(*directions.shape[:2], -1) for v in values.values())
        return Rows([Dense(block) for block in flat])

    outputs = call(module, inputs).detach()
    return outputs, Pullback(pullback)


def one_by_one(module: nn.Module, inputs: Inputs) -> tuple[Tensor, Pullback]:
    """Plain autograd, which suits every module and is the judge of the other paths."""
    weights = list(trainable(module).values())
    with differentiable_rnns(module):
        outputs = [call(module, take_rows(inputs, row))[0] for row in spans(row_count(inputs), 1)]

    def pullback(directions: Tensor) -> Rows:
        directions = directions.to(outputs[0])
        blocks = [w.new_zeros(*directions.shape[:2], *in_row_order(w).shape) for w in weights]
        for r, n in product(*map(range, directions.shape[:2])):
            if outputs[n].requires_grad:
                parts = torch.autograd.grad(
                    outputs[n], weights, directions[r, n], retain_graph=True, materialize_grads=True
                )
                for block, part in zip(blocks, parts, strict=True):
                    block[r, n] = in_row_order(part.to_dense())
        return Rows([Dense(block.view(*directions.shape[:2], -1)) for block in blocks])

    return torch.stack(outputs).detach(), Pullback(pullback)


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
        self.weights = list(trainable(module).values())
        self.size = sum(weight.numel() for weight in self.weights)
        probe = spread_rows(probe, 2) if self.size > _MANY_WEIGHTS else probe
        self.probe = differentiable(probe, module)
        self.dtype, self.device = self.weights[0].dtype, self.weights[0].device
        self.is_cpu = self.device.type == "cpu"
        self.probe_outputs, pullback = one_by_one(module, self.probe)
        self.width = self.probe_outputs.shape[1]
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(1, *self.probe_outputs.shape, generator=generator)
        self._probe_directions = noise.to(self.probe_outputs)
        truth = [block.dense() for block in pullback(self._probe_directions).blocks]
        if not math.isfinite(length := math.hypot(*(float(each.norm()) for each in truth))):
            raise ValueError("The model's derivatives are NaN or infinite. Check its weights.")
        if not torch.allclose(one_by_one(module, self.probe)[0], self.probe_outputs, rtol=1e-3):
            raise ValueError(
                "The model is random even in evaluation mode. Pass training=self.training to "
                "functional dropout, and turn off other noise."
            )
        fastest = "one_by_one" if is_scripted(module) else fastest
        candidates = list(_PATHS)[list(_PATHS).index(fastest) : -1]
        agreeing = (name for name in candidates if self._agrees(_PATHS[name], truth, length))
        self.path = next(agreeing, "one_by_one")

    def _agrees(self, path: Path, truth: list[Tensor], length: float) -> bool:
        try:
            rows = path(self.module, self.probe)[1](self._probe_directions)
        except Exception:  # the user's forward met vmap or repeated weights, and can fail anyhow
            return False
        # Weight by weight: a fault in a layer with small derivatives must not hide behind the rest.
        eps = torch.finfo(self.dtype).eps
        pairs = zip(rows.by_weight(self.weights), truth, strict=True)
        return all(
            got.dist(true) <= eps**0.5 * true.norm() + 10 * eps * length for got, true in pairs
        )

    def probe_rows(self) -> Rows:
        """Along one random direction."""
        return self.at(self.probe)[1](self._probe_directions)

    def outputs_like(self, inputs: Inputs) -> Tensor:
        """Some raw outputs that are as wide as those for `inputs`."""
        given, probed = ([each.shape[1:] for each in tensors_in(e)] for e in (inputs, self.probe))
        return (
            self.probe_outputs
            if given == probed
            else shaped_outputs(self.module, inputs).reshape(2, -1)
        )

    def at(self, inputs: Inputs) -> tuple[Tensor, Pullback]:
        """Raw outputs [n, width] in float64, and their pullback."""
        inputs = differentiable(inputs, self.module)
        try:
            outputs, pullback = _PATHS[self.path](self.module, inputs)
        except UnsupportedError:  # a branch that the probe did not take
            outputs, pullback = one_by_one(self.module, inputs)
        return outputs.double(), pullback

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
        return self.probe_rows().layout

    @property
    def row_floats(self) -> int:
        """What one row takes, with its dense layers left as factors."""
        return sum(map(sum, self.layout))

    def activations_for(self, inputs: Inputs) -> int:
        """`activation_bytes` for inputs that may be longer or of a finer resolution."""
        given, probed = _row_size(inputs), _row_size(self.probe)
        return self.activation_bytes * max(given, probed) // probed

    def chunks(
        self, directions: int, row_bytes: int, room: int, inputs: Inputs | None = None
    ) -> tuple[int, int]:
        """How many examples and directions fit in `room`, if a row needs `row_bytes` more."""
        activations = self.activations_for(self.probe if inputs is None else inputs)
        # Past the size of a CPU's cache, larger chunks are slower.
        cache = _CPU_CHUNK_BYTES if self.is_cpu else room
        per_row = activations + 2 * self.row_floats * self.dtype.itemsize + row_bytes
        per_example = 4 * activations  # patches repeat each input several times
        at_once = max(1, min(directions, (room // 16 - per_example) // per_row))
        cost = per_example + at_once * per_row
        return max(1, min(room // cost, max(32, cache // cost))), at_once
